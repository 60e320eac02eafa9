"""Shape inference with symbolic lengths. Such a call can be traced, but never lowered."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_gqa._attention import float8, mods, score
from jax_gqa._core import arguments


def has_symbolic_length(*tokens: Any) -> bool:
    return any(jax.export.is_symbolic_dim(x.shape[-3]) for x in tokens)


def _refuse(*_: Any, shapes: str) -> NoReturn:
    raise ValueError(
        "query and key must have fixed lengths to be compiled, because only batch axes may be "
        f"symbolic then; got shapes {shapes}. Export for a padded length, and pass the true lengths"
    )


_refused = Primitive("jax_gqa_symbolic_length")  # the identity
_refused.def_abstract_eval(lambda x, shapes: x)
ad.deflinear2(_refused, lambda cotangent, _, shapes: [_refused.bind(cotangent, shapes=shapes)])
batching.defvectorized(_refused)
mlir.register_lowering(_refused, _refuse)


def results(tokens: Sequence[jax.Array], given: dict[str, Any]) -> Any:
    """Stand-ins. They depend on all that has a gradient, so that no derivative lowers either."""
    query, key, value = tokens
    spec, _ = score.make_spec("attention", **given | {"query": query})
    float8.checked(spec, given["compute_dtype"], query.dtype)
    for name in ("score_mod", "mask_mod"):
        mods.uses_query_index(name, given[name])  # which checks the function
    options = (arguments.unwrapped(given[x]) for x in ("bias", "scale", *score.PER_HEAD.values()))
    arrays = [*tokens, *(x for x in options if isinstance(x, jax.Array))]
    if given["score_mod"] is not None:
        arrays.append(given["score_mod"](jnp.float32(0), *[jnp.int32(0)] * 4))
    total = sum(jnp.sum(x, dtype=np.float32) for x in arrays)
    total = _refused.bind(total, shapes=f"{query.shape} and {key.shape}")
    rows = jax.lax.full_like(query[..., 0], 0, np.float32) + total
    output = jnp.broadcast_to(rows[..., None], (*rows.shape, value.shape[-1])).astype(query.dtype)
    asked = {"return_residual": arguments.wide_dtype(query.dtype), "return_max_logit": np.float32}
    others = [rows.astype(dtype) for x, dtype in asked.items() if arguments.flag(x, given[x])]
    return (output, *others) if others else output
