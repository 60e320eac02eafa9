"""A model of each PTX instruction: a function from its operands to C++ over native/nvidia/*.h.

An operand is a C++ expression, and a vector is a list of them. `name` holds the qualifiers.
"""

import re

_MODELS = []

_INTEGER = r"[bus](?:8|16|32|64)"
_FLOAT = r"(?:f32|b?f16(?:x2)?)"
_SCALAR = re.compile(rf"{_INTEGER}|{_FLOAT}|tf32|e[45]m[23](?:x2)?|pred")


class Name(str):
    """Such as "cvt.rn.f16x2.f32"."""

    @property
    def parts(self):
        return self.split(".")

    @property
    def types(self):
        return [part for part in self.parts if _SCALAR.fullmatch(part)]

    def has(self, *qualifiers):
        return any(qualifier in self.parts for qualifier in qualifiers)


def models(pattern):
    """Registers the model of the instructions whose names start with these whole qualifiers."""

    def register(function):
        _MODELS.append((re.compile(rf"(?:{pattern})(?:\.|$)"), function))
        return function

    return register


def model(name, operands):
    for pattern, function in _MODELS:
        if pattern.match(name):
            return function(Name(name), *operands)
    raise LookupError(name)


def _bits(kind):
    width = 8 if kind[0] == "e" else int(re.search(r"\d+", kind)[0])
    return width * (2 if kind.endswith("x2") else 1)


def storage(kind):
    if kind == "pred":
        return "bool"
    return kind if re.fullmatch(r"[us]\d+|f32", kind) else f"u{_bits(kind)}"


def _read(kind, operand):
    return f"as<{storage(kind)}>({operand})"


def _write(kind, operand, value):
    return f"set({operand}, {storage(kind)}({value}));"


def _format(kind):
    return "Type::k" + re.sub(r"^b(?=\d)", "u", kind.removesuffix("x2")).capitalize()


def _vector(operand):
    return operand if isinstance(operand, list) else [operand]


def _array(kind, operands):
    return "{" + ", ".join(_read(kind, operand) for operand in _vector(operands)) + "}"


def _truth(holds):
    return str(bool(holds)).lower()


# One thread's registers


@models(r"fence\.proxy\.async(?!\.global)")
def _fence_async_proxy(name):
    return f"fence_async_proxy({_truth(not name.has('shared::cta'))});"


@models(r"fence|membar|prefetch|cp\.async\.bulk\.prefetch|mbarrier\.inval|griddepcontrol")
def _nothing(name, *operands):
    return ""


@models("createpolicy")
def _policy(name, result, *operands):
    return f"set({result}, 0);"


@models("bra")
def _branch(name, label):
    return f"goto {label};"


@models("trap")
def _trap(name):
    return "__trap();"


@models("mov")
def _move(name, result, value):
    (kind,) = name.types
    if isinstance(result, list):
        width = _bits(kind) // len(result)
        parts = (f"{_read(kind, value)} >> {i * width}" for i in range(len(result)))
        return "".join(_write(f"u{width}", *pair) for pair in zip(result, parts, strict=True))
    if isinstance(value, list):
        width = _bits(kind) // len(value)
        parts = (f"u64({_read(f'u{width}', x)}) << {i * width}" for i, x in enumerate(value))
        return _write(kind, result, " | ".join(parts))
    return _write(kind, result, _read(kind, value))


@models("setp")
def _compare(name, result, a, b):
    sign = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")[name.parts[1]]
    (kind,) = re.fullmatch(rf"setp\.\w+\.({_INTEGER}|f32)", name).groups()
    a, b = _read(kind, a), _read(kind, b)
    return f"{result} = {a} {sign} {b} && {a} == {a} && {b} == {b};"


@models("selp")
def _select(name, result, a, b, condition):
    (kind,) = name.types
    return _write(kind, result, f"{condition} ? {_read(kind, a)} : {_read(kind, b)}")


_OF_FLOATS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "fma": "fmaf({}, {}, {})",
    "neg": "-{}",
    "abs": "fabsf({})",
    "max": "greater({}, {})",
    "min": "lesser({}, {})",
    "ex2": "exp2f({})",
    "lg2": "log2f({})",
    "rcp": "1 / {}",
    "sqrt": "sqrtf({})",
    "rsqrt": "1 / __builtin_sqrt({})",
    "tanh": "__builtin_tanhf({})",
}


@models(rf"(?:{'|'.join(_OF_FLOATS)})(?:\.(?:rn|approx|full|ftz|NaN|sat|relu))*\.{_FLOAT}")
def _float_arithmetic(name, result, *operands):
    (kind,) = name.types
    flush = "flushed" if name.has("ftz") else "float"

    def element(shift):
        xs = [f"{flush}(decoded({_format(kind)}, as<u32>({x}) >> {shift}))" for x in operands]
        value = f"{flush}({_OF_FLOATS[name.parts[0]].format(*xs)})"
        if name.has("NaN"):
            value = f"__builtin_isunordered({', '.join(xs)}) ? as<f32>(0x7fffffff) : {value}"
        return f"encoded({_format(kind)}, {_clamped(name, value)}) << {shift}"

    return f"set({result}, {' | '.join(map(element, (0, 16) if 'x2' in kind else (0,)))});"


def _clamped(name, value):
    if name.has("relu"):
        return f"({value}) < 0 ? 0.f : ({value})"
    return f"saturated({value})" if name.has("sat") else value


_OF_INTEGERS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul.lo": "{} * {}",
    "mad.lo": "{} * {} + {}",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{1} < 8 * sizeof({0}) ? {0} << {1} : 0",
    "shr": "{1} < 8 * sizeof({0}) ? {0} >> {1} : -({0} < 0)",
    "prmt": "permuted({}, {}, {})",
    "lop3": "looked_up({}, {}, {}, {})",
}


@models(rf"(?:{'|'.join(_OF_INTEGERS)})\.(?:{_INTEGER}|pred)$")
def _integer_arithmetic(name, result, *operands):
    operation, kind = name.rsplit(".", 1)
    return _write(kind, result, _OF_INTEGERS[operation].format(*(_read(kind, x) for x in operands)))


@models("not")
def _not(name, result, value):
    (kind,) = name.types
    return _write(kind, result, ("!" if kind == "pred" else "~") + _read(kind, value))


@models(r"mul\.wide")
def _wide_product(name, result, a, b):
    (kind,) = name.types
    wide = f"{kind[0]}{2 * _bits(kind)}"
    return _write(wide, result, f"{wide}({_read(kind, a)}) * {_read(kind, b)}")


@models(r"cvt(?:\.(?:rn|rna|satfinite|relu|ftz))*\.(?:tf32|e[45]m[23]x2|" + _FLOAT + ")")
def _convert_to_float(name, result, *operands):
    to, kind = name.types
    if re.fullmatch(_INTEGER, kind):
        values = [f"float({_read(kind, x)})" for x in operands]
    else:
        shifts = (_bits(kind) // 2, 0) if "x2" in kind else (0,)
        values = [
            f"decoded({_format(kind)}, as<u32>({x}) >> {i})" for x in operands for i in shifts
        ]
    values = [_clamped(name, value) for value in values]
    if name.has("satfinite") and to[0] != "e":
        raise LookupError(name)
    encode = "encoded_tf32_away(" if name.has("rna") else f"encoded({_format(to)}, "
    parts = (f"{encode}{x}) << {i * _bits(to) // 2}" for i, x in enumerate(reversed(values)))
    return f"set({result}, {' | '.join(parts)});"


@models(r"cvt\.rni\.s32\.f32")
def _round_to_integer(name, result, value):
    return _write("s32", result, f"nearest_integer({_read('f32', value)})")


@models(r"cvt\.pack\.sat\.u8\.s32\.b32")
def _pack_bytes(name, result, high, low, rest):
    high, low = (f"saturated_byte({_read('s32', x)})" for x in (high, low))
    return _write("u32", result, f"{_read('u32', rest)} << 16 | {high} << 8 | {low}")


@models(rf"cvt\.{_INTEGER}\.{_INTEGER}")
def _convert_integer(name, result, value):
    to, kind = name.types
    return _write(to, result, _read(kind, value))


# Memory


def _place(name, address, size):
    if name.has("shared", "shared::cta", "shared::cluster"):
        space = "cluster" if name.has("shared::cluster") else "own"
        return f"{space}_shared({address}, {size}, {size})"
    return f"global({address}, {size})"


def _values(name, operands):
    """Declares `values`."""
    kind = name.types[-1]
    return f"const {storage(kind)} values[] = {_array(kind, operands)};"


def _reduction(name):
    if not re.match(r"red|atom|cp\.reduce", name):
        return "Reduction::kNone"
    (operation,) = (part for part in name.parts if part in ("add", "min", "max"))
    return f"Reduction::k{operation.capitalize()}"


def _reduction_and_type(name):
    return f"{_reduction(name)}, {_format(name.types[-1] if name.types else 'u8')}"


@models(r"(?:st|red)\.async")
def _store_to_peer(name, address, values, mbarrier):
    arguments = f"{address}, values, sizeof(values), {mbarrier}, {_reduction_and_type(name)}"
    return f"{_values(name, values)} store_to_peer({arguments});"


@models("ld")
def _load(name, results, address, policy=None):
    kind, results = name.types[-1], _vector(results)
    place = _place(name, address, len(results) * _bits(kind) // 8)
    code = "poll();" * name.has("acquire", "relaxed", "volatile")
    code += f"const auto* values = (const {storage(kind)}*){place};"
    return code + "".join(f"set({result}, values[{i}]);" for i, result in enumerate(results))


@models("st|red")
def _store(name, address, values, policy=None):
    place = _place(name, address, "sizeof(values)")
    code = f"{_values(name, values)} note_progress();"
    if name.parts[0] == "st":
        return f"{code} __builtin_memcpy({place}, values, sizeof(values));"
    return f"{code} reduce({_reduction_and_type(name)}, {place}, values, sizeof(values));"


@models("atom")
def _atomic(name, result, address, *operands):
    functions = dict(add="Add", min="Min", max="Max", exch="Exch", cas="CAS", **{"or": "Or"})
    (function,), (kind,) = (functions[x] for x in name.parts if x in functions), name.types
    place = f"({storage(kind)}*){_place(name, address, _bits(kind) // 8)}"
    return f"set({result}, atomic{function}({place}, {_array(kind, list(operands))[1:-1]}));"


@models(r"mapa\.shared::cluster")
def _map_to_block(name, result, address, rank):
    return f"set({result}, address_in_block({address}, {rank}));"


# Warps


@models(r"elect\.sync")
def _elect(name, results, members):
    return f"set({results[0]}, 0); {results[1]} = is_elected({members});"


@models(r"vote\.sync\.(?:all|any|ballot)")
def _vote(name, result, holds, members):
    return f"set({result}, __{name.parts[2]}_sync({members}, {holds}));"


@models(r"bar\.warp\.sync")
def _sync_warp(name, members):
    return f"__syncwarp({members});"


@models("movmatrix")
def _transpose(name, result, word):
    return f"set({result}, transposed({word}));"


@models(r"ldmatrix\.sync\.aligned(?=.*m8n8)")
def _load_matrices(name, results, address):
    results = _vector(results)
    arguments = f"{len(results)}, {_truth(name.has('trans'))}, {address}, words"
    code = f"u32 words[4]; load_matrices({arguments});"
    return code + "".join(f"set({result}, words[{i}]);" for i, result in enumerate(results))


@models(r"stmatrix\.sync\.aligned(?=.*m8n8)")
def _store_matrices(name, address, words):
    arguments = f"{len(_vector(words))}, {_truth(name.has('trans'))}, {address}, words"
    return f"u32 words[] = {_array('u32', words)}; store_matrices({arguments});"


@models("setmaxnreg")
def _set_registers(name, count):
    return f"set_registers({_truth(name.has('inc'))}, {count});"


# Barriers


@models(r"barrier\.cluster")
def _cluster_barrier(name):
    return "arrive_in_cluster();" if name.has("arrive") else "wait_for_cluster();"


@models(r"bar(?:rier)?(?:\.cta)?\.(?:sync|arrive)")
def _barrier(name, number, threads="kWholeBlock"):
    return f"meet_at_barrier({number}, {threads}, {_truth(name.has('sync'))});"


@models(r"bar(?:rier)?(?:\.cta)?\.red")
def _voting_barrier(name, result, number, *operands):
    threads, vote = ("kWholeBlock", *operands)[-2:]
    outcome = "noes == 0" if name.has("and") else "ayes"
    return f"{result} = meet_at_barrier({number}, {threads}, true, {vote}).{outcome};"


def _mbarrier(name, address):
    if name.has("shared::cluster"):
        return address
    return f"shared_address({_place(name, address, 8)})"


@models(r"mbarrier\.init")
def _init_mbarrier(name, address, arrivals):
    return f"init_mbarrier({_mbarrier(name, address)}, {arrivals});"


@models(r"mbarrier\.arrive")
def _arrive(name, state, address, count="1"):
    counts = f"1, {count}" if name.has("expect_tx") else f"{count}, 0"
    return f"set({state}, update_mbarrier({_mbarrier(name, address)}, {counts}));"


@models(r"mbarrier\.expect_tx")
def _expect_bytes(name, address, count):
    return f"update_mbarrier({_mbarrier(name, address)}, 0, {count});"


@models(r"mbarrier\.(?:wait|try_wait|test_wait)")
def _test_mbarrier(name, result, address, phase, time_limit=None):
    """ptx.py calls a try_wait in a loop `wait`."""
    blocks = _truth(name.has("wait"))
    return f"{result} = test_mbarrier({_mbarrier(name, address)}, {phase}, {blocks});"


# Asynchronous copies


@models(r"cp\.async\.c[ag]")
def _copy(name, to, source, size, *rest):
    (read,) = rest[: len(rest) - name.has("L2::cache_hint")] or (size,)
    return f"start_copy({to}, {source}, {size}, {read});"


@models(r"cp\.async\.(?:commit_group|wait_group|wait_all)")
def _copy_group(name, pending="0"):
    commit, wait = "commit_copies();", f"wait_for_copies({pending});"
    return commit * (not name.has("wait_group")) + wait * (not name.has("commit_group"))


@models(r"cp\.async\.mbarrier\.arrive")
def _arrive_after_copies(name, address):
    return f"arrive_after_copies({_mbarrier(name, address)}, {_truth(name.has('noinc'))});"


@models(r"cp\.async\.bulk\.commit_group")
def _commit_stores(name):
    return "commit_stores();"


@models(r"cp\.async\.bulk\.wait_group")
def _wait_for_stores(name, pending):
    return f"wait_for_stores({pending}, {_truth(name.has('read'))});"


def _blocks(name, rest):
    return f"u16({rest[0]})" if name.has("multicast::cluster") else "kNoMulticast"


@models(r"cp\.async\.bulk\.tensor\.\dd\.shared::\w+\.global")
def _load_tensor(name, to, source, mbarrier, *rest):
    tensor_map, corner = source
    arguments = f"{to}, u64({tensor_map}), {len(corner)}, corner, {mbarrier}, {_blocks(name, rest)}"
    return f"const int corner[] = {_array('s32', corner)}; load_tensor({arguments});"


@models(r"cp(?:\.reduce)?\.async\.bulk\.tensor\.\dd\.global\.shared::cta")
def _store_tensor(name, to, source, policy=None):
    tensor_map, corner = to
    arguments = f"u64({tensor_map}), {len(corner)}, corner, {source}, {_reduction(name)}"
    return f"const int corner[] = {_array('s32', corner)}; store_tensor({arguments});"


@models(r"cp\.async\.bulk\.shared::\w+\.global")
def _load_bulk(name, to, source, size, mbarrier, *rest):
    return f"load_bulk({to}, {source}, {size}, {mbarrier}, {_blocks(name, rest)});"


@models(r"cp(?:\.reduce)?\.async\.bulk\.shared::cluster\.shared::cta")
def _copy_to_peer(name, to, source, size, mbarrier):
    return f"copy_to_peer({to}, {source}, {size}, {mbarrier}, {_reduction_and_type(name)});"


@models(r"cp(?:\.reduce)?\.async\.bulk\.global\.shared::cta")
def _store_bulk(name, to, source, size, policy=None):
    return f"store_bulk({to}, {source}, {size}, {_reduction_and_type(name)});"


# Products


def _product_types(name):
    """Of the operands. The sums have 32 bits, and the depth is 32 bytes."""
    sums, left, right = name.types[:3]
    if _bits(sums) != 32 or int(re.search(r"n\d+k(\d+)", name)[1]) * _bits(left) != 256:
        raise LookupError(name)
    return f"{_format(left)}, {_format(right)}"


@models(r"mma\.sync\.aligned\.m16n8k\d+\.row\.col")
def _mma(name, results, left, right, sums):
    registers = ", ".join(_array("u32", operand) for operand in (left, right, sums))
    code = f"Mma own = {{{_product_types(name)}, {registers}}}; multiply(own);"
    return code + "".join(f"set({result}, own.sums[{i}]);" for i, result in enumerate(results))


@models(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k\d+")
def _wgmma(name, sums, left, right, adds, left_sign="1", right_sign="1", *transposed):
    is_shared = not isinstance(left, list)
    left_transposed, right_transposed = ("0", "0", *transposed)[-2:]
    fields = [
        *(_product_types(name), re.search(r"m64n(\d+)", name)[1], f"bool({adds})"),
        *(_truth(is_shared), f"bool({left_transposed})", f"bool({right_transposed})"),
        *(f"{left_sign} * {right_sign}", left if is_shared else "0", right),
        *("{}" if is_shared else _array("u32", left), "sums"),
    ]
    addresses = ", ".join(f"&{register}" for register in sums)
    return f"void* const sums[] = {{{addresses}}}; start_product({{{', '.join(fields)}}});"


@models(r"wgmma\.(?:fence|commit_group|wait_group)")
def _product_group(name, pending=""):
    verb = dict(fence="fence", commit_group="commit", wait_group="wait_for")[name.parts[1]]
    return f"{verb}_products({pending});"
