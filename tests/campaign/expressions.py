"""Random functions of (s, b, h, i, j) as Python source, so that a failure can print its function.

Whatever decides a comparison or an index is exact in any order of evaluation. Only the terms of
`Writer.smooth` round, and only they have gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

INTEGERS = ("int8", "uint8", "int16", "uint16", "uint32", *["int32"] * 7)
FLOATS = ("float16", "bfloat16", *["float32"] * 3)
_WIDE = ("int64", "uint64", "float64")
_LEVELS = (0.0, -0.0, 0.5, 1.0, -1.0, 2.5, -3.0, 7.0, 64.0, np.inf, -np.inf, np.nan)
_NUMBERS = (0, 1, 2, 3, 5, 7, 16, 31, 32, 37, 64, 100, 127)
_MODES = ("mode='clip'", "mode='fill', fill_value=1", "mode='drop', fill_value=0")

# {x}, {y} and {z} have the result's type {t}. {n} is an integer, {p} a bool and {c} a small number.
_OF_ANY_TYPE = (
    "jnp.where({p}, {x}, {y})",
    "jnp.where({p}, {x}, {y})",
    "jnp.select([{p}, {n} > {c}], [{x}, {y}], {z})",
    "lax.select_n(jnp.int32({n} % 3), {x}, {y}, {z})",
    "jax.jit(lambda x, unused: jnp.where({p}, x, {y}))({x}, {n})",
    "jax.checkpoint(lambda x: jax.jit(lambda: x)())({x})",
    "jnp.stack([{x}, {y}, {z}])[{c} % 3]",
    "jnp.array([[{x}, {y}]]).reshape(2, 1)[::-1][0, 0]",
    "jnp.concatenate([jnp.full(2, {x}), {y}[None]])[1:].max()",
    "jnp.maximum({x}, {y})",
    "jnp.minimum({x}, {y})",
)
_RARE = (
    "lax.cond({p}, lambda: {x}, lambda: {y})",
    "lax.switch(jnp.int32({n}), [lambda x: x, lambda x: {y}, lambda x: {z}], {x})",
    "lax.cond({p}, lambda x, y: x, lambda x, y: y, {x}, {y})",
    "lax.fori_loop(0, 2, lambda _, x: jnp.where({p}, x, {y}), {x})",
    "jnp.stack([{x}, {y}]).at[{n}].get(mode='clip')",
    "jnp.stack([{x}, {y}]).at[1].set({z}).min()",
    "jnp.sort(jnp.stack([{x}, {y}]))[0]",
    "jnp.broadcast_to({x}, (2, 2)).max(0)[1]",
    "jnp.where(jnp.zeros(0, bool).any(), {x}, {y})",
    "lax.optimization_barrier(({x}, {n}))[0]",
)
_OF_NUMBERS = (
    *("(-{x})", "abs({x})", "jnp.sign({x})", "lax.stop_gradient({x})", "jnp.clip({x}, {y}, {z})"),
    # JAX's vmap raises if a bound of `clamp` is mapped along an axis that its operand is not.
    "lax.clamp({y}, jnp.where({y} == {z}, {x}, {x}), {z})",
    *("jnp.clip({x}, 1, {c})", "jnp.where({p}, {x}, {c})"),
)
_OF_INTEGERS = (
    *(f"({{x}} {sign} {{{other}}})" for sign in "+--*&|^" for other in "yc"),
    *("({x} << {y})", "({x} >> {y})", "({x} >> {c} % 9)", "lax.shift_right_logical({x}, {y})"),
    *("({x} // ({c} + 1 & 127 | 1))", "({x} // 64)", "({x} % 16)", "({x} % {y})", "({c} - {x})"),
    *("({x} // ({y} | 1))", "lax.div({x}, {y} | 1)", "lax.rem({x}, {y} | 1)", "(~{x})"),
    *("({x} ** ({c} % 4))", "jnp.square({x})", "{p}.astype({t})", "{n}.astype({t})"),
    *(
        "{n}.astype({t})",
        "{f}.astype({t})",
        "({x} * jnp.arange(3, dtype={t}) + {y}).sum(dtype={t})",
    ),
    *("jnp.stack([{x}, {y}]).prod(dtype={t})", "jnp.full(3, {c}).sum().astype({t})"),
)
_OF_FLOATS = (
    *("jnp.floor({x})", "jnp.ceil({x})", "jnp.round({x})", "lax.round({x})", "jnp.trunc({x})"),
    *("jax.nn.relu({x})", "{p}.astype({t})", "jnp.int8({n}).astype({t})", "jnp.fmax({x}, {y})"),
    *("jnp.nan_to_num({x}, posinf=9, neginf=-9)", "tripled_jvp({x})", "tripled_vjp({x}, {n})"),
)
_OF_FLOAT32 = ("({x} + {y})", "({x} - {y})", "({x} * 0.5)", "({x} / 4)", "{f}.astype({t})")
_OF_BOOLS = (
    *("({x} & {y})", "({x} | {y})", "({x} ^ {y})", "(~{x})", "({x} & {y})", "({x} | ~{y})"),
    *("({x} + {y})", "({x} > {y})", "({x} == {y})", "jnp.stack([{x}, {y}]).all()"),
    *("{n}.astype(bool)", "{f}.astype(bool)", "jnp.isnan({f})", "jnp.isfinite({f})"),
    *(
        "jnp.isinf({f})",
        "jnp.isin({n}, jnp.array([1, 5, {c}]))",
        "(({n} + jnp.arange(4)) == 3).any()",
    ),
)
_SMOOTH = (
    *("({x} + {y})", "({x} - {y} / 2)", "({x} * jnp.tanh({y}))", "jnp.sin({x})", "(0.5 * {x})"),
    *("jax.nn.softplus({x})", "jax.nn.gelu({x})", "jax.nn.silu({x})", "jnp.logaddexp({x}, {y})"),
    *("({x} / (1 + {y} ** 2))", "jnp.log1p(jnp.square({x}))", "jnp.where({p}, {x}, {y})"),
    *("tripled_jvp({x})", "tripled_vjp({x}, {n})", "({x} + lax.stop_gradient({y}))"),
    *("(jnp.stack([{x}, {y}]) * np.float32([1, -0.5])).sum()", "jnp.stack([{x}, {y}]).mean()"),
    *("jax.jit(lambda x, unused: x + {y})({x}, {n})", "jnp.stack([{x}, {y}, {z}])[{c} % 3]"),
    *("({x} + jnp.clip(jnp.nan_to_num({f}), -1, 1).astype('float32'))", "({x} + {p})"),
)
_RARE_AND_SMOOTH = (*_RARE[:4], "jnp.arctan({x})", "jax.nn.logsumexp(jnp.stack([{x}, {y}]))")


@jax.custom_jvp
def tripled_jvp(x):
    """The identity, but for its derivative."""
    return x


@jax.custom_vjp
def tripled_vjp(x, unused):
    return x


tripled_jvp.defjvp(lambda x, tangents: (tripled_jvp(*x), 3 * tangents[0]))
tripled_vjp.defvjp(lambda x, unused: (x, None), lambda _, cotangent: (3 * cotangent, None))


def evaluated(source, arrays):
    names = {"jax": jax, "jnp": jnp, "lax": lax, "np": np, "inf": np.inf, "nan": np.nan}
    return eval(source, names | {x.__name__: x for x in (tripled_jvp, tripled_vjp)} | arrays)


def _is_float(dtype):
    return "float" in dtype


def array(die, name, shape, dtype):
    """Weights are normal. Others have runs of one value, so that intervals decide some tiles."""
    generator, size = die.generator, int(np.prod(shape))
    if name.startswith("w"):
        return generator.standard_normal(shape).astype(dtype)
    runs = np.cumsum(generator.random(size) < die.one_of(1, 5 / size, 0.02)).reshape(shape)
    if _is_float(dtype):
        return generator.choice(_LEVELS, size + 1)[runs].astype(jnp.dtype(dtype))
    if dtype == "bool":
        return (runs + die.between(0, 1)) % 2 == 0
    limits = np.iinfo(dtype)
    levels = np.array([limits.min, limits.max, 0, 1, 2, 3, 5, 64], dtype)
    return generator.choice(levels, size + 1)[runs] if die.one_in(2) else (runs - 2).astype(dtype)


class Writer:
    """`arrays` collects the (shape, type) of each array that the source names."""

    def __init__(self, die, sequences, heads, x64):
        self.die, self.arrays, self.sizes = die, {}, {"b": sequences, "h": heads}
        self.is_wide, self.has_rare = x64 and die.one_in(3), die.one_in(4)

    def _type(self, types):
        wide = [x for x in _WIDE if self.is_wide and _is_float(x) == _is_float(types[0])]
        return self.die.one_of(*types, *wide)

    def _filled(self, template, dtype, depth, operand):
        def less():
            return depth - self.die.one_of(1, 1, 2)

        parts = dict.fromkeys("xyz", lambda: operand(less())) | {
            "n": lambda: self.exact(self._type(INTEGERS), less()),
            "f": lambda: self.exact(self._type(FLOATS), less()),
            "p": lambda: self.exact("bool", less()),
            "c": lambda: self.die.one_of(*_NUMBERS),
            "t": lambda: repr(dtype),
        }
        return template.format(**{x: part() for x, part in parts.items() if f"{{{x}}}" in template})

    def _constant(self, dtype):
        die = self.die
        if _is_float(dtype) or dtype == "bool":
            return f"jnp.{dtype}({die.one_of(*_LEVELS)})"
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        number = die.one_of(*_NUMBERS, low, high, high // 2 + 1, max(low, -1), max(low, -64))
        return f"jnp.asarray(np.{dtype}({number}))"

    def _index(self, size, depth, inside):
        die = self.die
        if die.one_in(6):
            return str(die.between(-size, size - 1))
        index = self.exact(self._type(INTEGERS), depth - 1)
        if inside or die.one_in(2):  # from -size, where JAX counts from the end
            return f"jnp.int32({index}) % {2 * size} - {size}"
        return index

    def _look_up(self, dtype, depth, prefix="a"):
        die, name = self.die, f"{prefix}{len(self.arrays)}"
        axes = [
            die.one_of("b", "h", 1, 3, 7, 100, 300) for _ in range(die.one_of(0, 1, 1, 2, 2, 3))
        ]
        shape = [self.sizes.get(x, x) for x in axes]
        shape[:-2] = [min(x, 7) for x in shape[:-2]]
        if self.has_rare and np.prod(shape) > 50:  # a `cond` copies it for each of the dense scores
            axes = shape = [300]
        self.arrays[name] = tuple(shape), dtype
        if not shape:
            return name
        form = die.one_of("plain", "plain", "mode", "mode", "take", "chain", "slice", "window")
        # Without a mode, JAX may drop the gradient of an index that it clamps.
        inside = prefix == "w" and form not in ("mode", "take")
        indices = [
            axis if self.sizes.get(axis) == size else self._index(size, depth, inside)
            for axis, size in zip(axes, shape, strict=True)
        ]
        *first, last = indices
        whole, row = ", ".join(indices), name + "".join(f"[{x}]" for x in first)
        match form:
            case "mode":
                wraps = die.one_of("", "", ", wrap_negative_indices=False")
                default = ["mode='fill'"] * (prefix != "w")
                return f"{name}.at[{whole}].get({die.one_of(*_MODES, *default)}{wraps})"
            case "take":
                mode = die.one_of(*_MODES[:2], "mode='wrap'")
                return f"jnp.take({name}.ravel(), jnp.int32({last}), {mode})"
            case "chain":
                return f"{row}[{last}]"
            case "slice":
                return f"{name}[{', '.join([*first, die.one_of(':2', '-3:', '::150')])}][:3].max()"
            case "window":
                return f"lax.dynamic_slice_in_dim({name}.ravel(), jnp.int32({last}), 1)[0]"
        return f"{name}[{whole}]"

    def _comparison(self, depth):
        die = self.die
        dtype = self._type(die.one_of(INTEGERS, INTEGERS, FLOATS))
        x, y = self.exact(dtype, depth - 1), self.exact(dtype, depth - die.one_of(1, 2))
        if die.one_in(4):  # a weak type, or one that JAX promotes
            y = die.one_of(die.one_of(*_NUMBERS), 2.5, self.exact("int16", depth - 1))
        return f"({x} {die.one_of('<', '<=', '>', '>=', '==', '!=')} {y})"

    def exact(self, dtype, depth):
        die = self.die
        if dtype == "bool" and (depth <= 0 or die.one_in(2)):
            return self._constant(dtype) if die.one_in(12) else self._comparison(depth)
        if depth <= 0:
            if die.one_in(6):
                return self._constant(dtype)
            index = die.one_of(*"ijijijbh", "(i - j)", "(j - i + h)", "(i // 64)", "(j // 64)")
            if _is_float(dtype):
                return f"jnp.{dtype}(jnp.int8({index} // 8))"
            return index if dtype == "int32" else f"jnp.{dtype}({index})"
        if die.one_in(2 if _is_float(dtype) else 5):
            return self._look_up(dtype, depth)
        if self.has_rare and die.one_in(5):
            templates = _RARE
        elif die.one_in(4):
            templates = _OF_ANY_TYPE
        elif _is_float(dtype):
            templates = _OF_NUMBERS + _OF_FLOATS + _OF_FLOAT32 * 2 * (dtype == "float32")
        else:
            templates = _OF_BOOLS if dtype == "bool" else _OF_NUMBERS + _OF_INTEGERS
        return self._filled(die.one_of(*templates), dtype, depth, lambda x: self.exact(dtype, x))

    def smooth(self, depth):
        """A float32 of moderate size."""
        die = self.die
        if depth <= 0 or die.one_in(6):
            leaf = die.one_of("s", "s", "s", "jnp.float32(0.5)", None, None, None)
            return leaf or self._look_up("float32", die.between(1, 2), "w")
        templates = _RARE_AND_SMOOTH if self.has_rare and die.one_in(4) else _SMOOTH
        return self._filled(die.one_of(*templates), "float32", depth, self.smooth)

    def mask_mod(self):
        return f"lambda b, h, i, j: {self.exact('bool', self.die.between(2, 4))}"

    def score_mod(self):
        score = self.die.one_of("s + ", "") + self.smooth(self.die.between(1, 3))
        if self.die.one_in(4):
            score = f"jnp.where({self.exact('bool', 2)}, {score}, -inf)"
        return f"lambda s, b, h, i, j: {score}"
