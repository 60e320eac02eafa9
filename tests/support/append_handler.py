"""The handler `cache_append`, called directly and held bit for bit to a model in NumPy.

Tokens and angles have so few bits that a rotation's products are exact. Then it does not matter
which of them a compiler fuses with the sum.
"""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_gqa._attention.backends import gpu
from jax_gqa._cache.native import USUAL_TABLE, build_append
from jax_gqa._core import native
from jax_gqa._jit import devices

FLOAT8, INT8 = np.dtype(jnp.float8_e4m3fn), np.dtype(np.int8)
LIMITS = {FLOAT8: 448, INT8: 127}
_STATE = ("key_cache", "value_cache", "key_scales", "value_scales")
_TABLE_ROWS = 256
_WIDTH = 5  # of a page table


def call_handler(name, operands, results, fetch=jax.device_get, **attributes):
    """Each result is given as an array like it, or as the name of the operand that it replaces."""
    native.extension()
    aliases = {
        list(operands).index(like): index
        for index, like in enumerate(results.values())
        if isinstance(like, str)
    }
    likes = [operands[like] if isinstance(like, str) else like for like in results.values()]
    call = jax.ffi.ffi_call(native.target_name(name), likes, input_output_aliases=aliases)
    values = call(*operands.values(), buffers=",".join([*operands, *results]), **attributes)
    return fetch(dict(zip(results, values, strict=True)))


def _fetch_whole_results(results):
    """The others stay on the device, since initcheck reports a copy of rows that nothing wrote."""
    in_part = ("rotated_query", "page_owners")
    return {name: x if name in in_part else jax.device_get(x) for name, x in results.items()}


def quantized(x, dtype, factors=None):
    """(entries, scales) of float32 [..., channels]. With fixed `factors` there are no scales."""
    limit, scales = np.float32(LIMITS[dtype]), None
    if factors is None:
        largest = np.abs(x).max(-1, keepdims=True)
        usable = np.isfinite(largest) & (largest >= 2.0**-100)
        scales = np.where(usable, largest * (1 / limit), largest * 0)
        x, factors = np.where(usable, x, 0), 1 / np.where(usable, scales, 1)
    x = np.clip(x * factors, -limit, limit)
    entries = np.rint(np.nan_to_num(x)) if dtype == INT8 else x
    return entries.astype(dtype), None if scales is None else scales[..., 0]


@dataclasses.dataclass(frozen=True)
class Append:
    """The static half of a call. Each sequence has room for 5 * `page` tokens."""

    B: int = 6
    T: int = 3
    N: int = 6
    K: int = 3
    D: int = 48
    Dv: int | None = 24  # None for a latent cache
    dtype: type = jnp.bfloat16
    stored: np.dtype | None = None
    fixed: bool = False  # an 8-bit cache's scales
    page: int = 8
    paged: bool = False
    circular: bool = False
    packed: bool = False
    read_only: bool = False
    causal: bool = True
    window: tuple[int, int] | None = None
    pairs: int = 16
    interleaved: bool = False
    positions: bool = False

    @property
    def capacity(self):
        return _WIDTH * self.page

    @property
    def sides(self):
        return {"key": self.D} | ({} if self.Dv is None else {"value": self.Dv})

    @property
    def rotary_start(self):
        return self.D - 2 * self.pairs if self.Dv is None else 0

    def _tokens(self, rng, heads, channels):
        """Heads of many sizes. A few are zero or too small to scale, or hold NaN or infinity."""
        shape = (1 if self.packed else self.B, self.T, heads)
        sizes = rng.choice([0, 2.0**-112, *2.0 ** np.arange(-12, 3)], (*shape, 1))
        x = rng.integers(-255, 256, (*shape, channels)) * sizes
        x[rng.random(x.shape) < 0.04 / channels] = np.nan
        x[rng.random(x.shape) < 0.04 / channels] = -np.inf
        return x.astype(self.dtype)

    def operands(self, rng):
        """The first sequence is long, the second idle and the third not allowed."""
        B, T, K = self.B, self.T, self.K
        slots = (K, B * _WIDTH, self.page) if self.paged else (B, K, self.capacity)
        found = {"query": self._tokens(rng, self.N, self.D)}
        for side, channels in self.sides.items():
            old = rng.integers(-9, 9, (*slots, channels))
            found[f"{side}_cache"] = old.astype(self.stored or self.dtype)
            if not self.read_only:
                found[side] = self._tokens(rng, K, channels)
            if self.fixed:
                found[f"{side}_factors"] = 2 ** rng.uniform(-3, 9, (K, channels)).astype("f")
            elif self.stored:
                found[f"{side}_scales"] = rng.random(slots, np.float32)
        if self.fixed:
            found["query_factors"] = rng.random((K, self.D), np.float32)
        for name in ("cos", "sin") if self.pairs else ():
            found[name] = (rng.integers(-64, 65, (_TABLE_ROWS, self.pairs)) / 64).astype("f")
        counts = rng.integers(0, 1 + (T // B if self.packed else T), B)
        counts[:2] = 0
        counts[0] = T - counts.sum() - T // 8 if self.packed else T
        if self.packed:
            found["token_starts"] = np.cumsum([T // 16, *counts], dtype=np.int32)
        else:
            found["new_lengths"] = counts.astype(np.int32)
        longest = _TABLE_ROWS if self.circular else self.capacity
        found["lengths"] = rng.integers(-1, longest + 2, B, np.int32)
        found["lengths"][0] = rng.integers(0, longest - counts[0] + 1) + self.read_only * counts[0]
        found["allowed"] = np.arange(B) != 2
        if self.positions:
            found["positions"] = rng.integers(0, _TABLE_ROWS, found["query"].shape[:2], np.int32)
        if self.window:
            found["window"] = np.int32(self.window)
        if self.paged:
            table = rng.permutation(B * _WIDTH).reshape(B, _WIDTH).astype(np.int32)
            table[2], table[4], table[5, rng.integers(_WIDTH)] = table[0], table[3], -1
            found["page_table"] = table
        return found

    def results(self, operands):
        changed = () if self.read_only else (x for x in _STATE if x in operands)
        found = {f"new_{name}": name for name in changed}
        found |= {} if self.read_only else {"new_cache_lengths": "lengths"}
        found["bounds"] = np.zeros((self.B, self.K, 4), np.int32)
        found["query_offset"] = np.zeros((self.B, self.K), np.int32)
        return found | ({"rotated_query": operands["query"]} if self.pairs or self.fixed else {})

    def attributes(self):
        flags = {name: getattr(self, name) for name in ("causal", "circular", "interleaved")}
        return flags | {"rotary_start": np.int32(self.rotary_start)}

    def run(self, operands, target=None):
        """With a target, on the GPU kernels."""
        results, attributes = self.results(operands), self.attributes()
        if target:
            cache_type = gpu.CacheType({None: 0, FLOAT8: 1, INT8: 2}[self.stored])
            table = operands.get("cos", USUAL_TABLE)
            attributes |= build_append(self.dtype, table, target, False, cache_type).attributes()
            attributes |= {
                "has_clusters": target == devices.HOPPER,
                "shared_bytes": np.int32(16),
                "cache_type": np.int32(cache_type),
                "element_bytes": np.int32(np.dtype(self.dtype).itemsize),
            }
            if self.paged and not self.read_only:
                results["page_owners"] = np.zeros(self.B * _WIDTH, np.int32)
        return call_handler("cache_append", operands, results, _fetch_whole_results, **attributes)

    def _rows(self, given, b):
        if not self.packed:
            return np.arange(given["new_lengths"][b])
        return np.arange(*np.clip(given["token_starts"][b : b + 2], 0, self.T))

    def _rotated(self, x, given, position):
        x, start, pairs = x.astype(np.float32), self.rotary_start, self.pairs
        if pairs:
            first = start + np.arange(pairs) * (2 if self.interleaved else 1)
            second = first + (1 if self.interleaved else pairs)
            a, b, cos, sin = (
                x[:, first],
                x[:, second],
                given["cos"][position],
                given["sin"][position],
            )
            x[:, first], x[:, second] = a * cos - b * sin, b * cos + a * sin
        return x

    def _pages(self, given, b, first, end):
        """Those of a sequence's tokens first:end, as far as its table goes."""
        tokens = np.arange(max(first, 0), min(end, self.capacity))
        return given["page_table"][b, np.unique(tokens // self.page)].tolist()

    def _admitted(self, given):
        """(rows, the number of the first one's token), by sequence."""
        left = self.window[0] if self.window else 2**31
        longest = 2**30 if self.circular else self.capacity
        found, needed = {}, {}
        for b, length in enumerate(given["lengths"].tolist()):
            rows = self._rows(given, b)
            offset = length - len(rows) * self.read_only
            if not (given["allowed"][b] and 0 <= length <= longest):
                continue
            if self.paged and len(rows):
                needed[b] = self._pages(given, b, offset - left, offset + len(rows))
            numbers = offset + np.arange(len(rows) if self.pairs and not self.positions else 0)
            fits = offset + len(rows) <= longest and (offset >= 0 or not self.causal)
            fits &= not self.circular or left + len(rows) <= self.capacity
            if fits and all(0 <= x < _TABLE_ROWS for x in numbers):
                found[b] = rows, offset
        uses = collections.Counter(page for pages in needed.values() for page in pages)
        for b in found.keys() & needed.keys():
            rows, offset = found[b]
            written = [] if self.read_only else self._pages(given, b, offset, offset + len(rows))
            if -1 in needed[b] or any(uses[page] > 1 for page in written):
                del found[b]
        return found

    def _store(self, given, found, side, head, b, number):
        slot = (b, slice(None), number % self.capacity)
        if self.paged:
            slot = (slice(None), given["page_table"][b, number // self.page], number % self.page)
        if self.stored:
            head, scales = quantized(head, self.stored, given.get(f"{side}_factors"))
            if scales is not None:
                found[f"new_{side}_scales"][slot] = scales
        found[f"new_{side}_cache"][slot] = head

    def expected(self, given):
        """(results, the rows of rotated_query that are written)"""
        likes = self.results(given).items()
        found = {name: (given[x] if isinstance(x, str) else x).copy() for name, x in likes}
        found["bounds"][..., 0] = -1
        written = np.zeros(given["query"].shape[:2], bool)
        left, right = self.window or (2**31, 2**31)
        for b, (rows, offset) in self._admitted(given).items():
            count, batch = len(rows), 0 if self.packed else b
            first = offset - max(offset - left, 0) // self.capacity * self.capacity
            high = first if self.causal else first + min(right, count)
            found["bounds"][b] = count, first + count, max(first - left, -self.T), high
            found["query_offset"][b] = first
            written[batch, rows] = True
            for number, row in enumerate(rows, offset):
                position = given["positions"][batch, row] if self.positions else number
                rotated = functools.partial(self._rotated, given=given, position=position)
                if "rotated_query" in found:
                    factors = (
                        given["query_factors"].repeat(self.N // self.K, 0) if self.fixed else 1
                    )
                    found["rotated_query"][batch, row] = (
                        rotated(given["query"][batch, row]) * factors
                    )
                for side in () if self.read_only else self.sides:
                    head = given[side][batch, row].astype(np.float32)
                    self._store(
                        given, found, side, rotated(head) if side == "key" else head, b, number
                    )
            if not self.read_only:
                found["new_cache_lengths"][b] += count
        return found, written

    def check(self, target=None, seeds=3):
        for seed in range(seeds):
            given = self.operands(np.random.default_rng(seed))
            results = self.run(given, target)
            with np.errstate(invalid="ignore"):
                expected, written = self.expected(given)
                assert expected["bounds"][0, 0, 0] > 0, "the long sequence must be admitted"
                for name, wanted in expected.items():
                    rows = written if name == "rotated_query" else ...
                    pair = (np.asarray(x[rows], np.float64) for x in (results[name], wanted))
                    np.testing.assert_array_equal(*pair, f"{name}, seed {seed}, {self}")

    def check_hostile_starts(self, target=None):
        """They are clamped, and only the slots of the tokens that they then give may change."""
        rng = np.random.default_rng(0)
        values = [-(2**31), -1, 0, 1, self.T // 2, self.T - 1, self.T, self.T + 1, 2**31 - 1]
        for _ in range(12):
            given = self.operands(rng)
            given["token_starts"] = rng.choice(values, self.B + 1).astype(np.int32)
            given["lengths"] %= 4
            results = self.run(given, target)
            with np.errstate(invalid="ignore"):
                expected, _ = self.expected(given)
            for name in "bounds", "new_cache_lengths":
                np.testing.assert_array_equal(results[name], expected[name])
            for side in self.sides:
                old, new = given[f"{side}_cache"], f"new_{side}_cache"
                kept = (expected[new] == old).all(-1)
                assert (results[new][kept] == old[kept]).all()


_LONG = {"T": 150, "page": 32}  # on a GPU these take the second kernel
_ODD = {"dtype": jnp.float32, "stored": INT8, "pairs": 5, "D": 40, "Dv": 72}
_LATENT = {"K": 1, "N": 2, "D": 576, "Dv": None, "pairs": 32}

# They take three GPU binaries: the tokens' type and float8 in bfloat16, and int8 in float32.
CASES = {
    "packed": Append(packed=True, T=20, paged=True, positions=True),
    "packed_long": Append(packed=True, B=37, **_LONG, window=(9, 0)),
    "circular": Append(circular=True, window=(37, 0), interleaved=True),
    "circular_long": Append(circular=True, **_LONG, window=(10, 3), causal=False),
    "read_only": Append(read_only=True, T=9, paged=True, window=(5, 0)),
    "read_only_long": Append(read_only=True, packed=True, circular=True, **_LONG, window=(4, 0)),
    "cross": Append(read_only=True, causal=False, T=30, paged=True, pairs=0),
    "latent": Append(**_LATENT, paged=True),
    "float8": Append(stored=FLOAT8, D=80, paged=True),
    "float8_packed": Append(stored=FLOAT8, packed=True, **_LONG, pairs=0),
    "float8_fixed": Append(stored=FLOAT8, fixed=True, interleaved=True),
    "float8_latent": Append(stored=FLOAT8, **_LATENT, T=20),
    "int8": Append(**_ODD, circular=True, window=(20, 0)),
    "int8_fixed_long": Append(**_ODD, fixed=True, **_LONG, paged=True),
    "int8_latent": Append(**_ODD | {"Dv": None}, interleaved=True),
}
HOSTILE = {
    "short": Append(packed=True, T=8),
    "long": Append(packed=True, **_LONG, paged=True),
    "float8": Append(packed=True, **_LONG, stored=FLOAT8),
}
