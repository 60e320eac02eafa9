"""Compares results with a float32 reference. A judge says what is wrong, or returns None."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

# Attention is judged in blocks of one head's tokens, so that one bad row is not averaged away.
BLOCK_TOKENS = 32
# Relative RMS error of a block. Rounding to bfloat16 alone gives about 0.002.
TOLERANCE = 0.02
# Results under two independent masks differ by about sqrt(2 * rate). No dropout gives 0.71 of it.
_OTHER_MASK_RANGE = (0.8, 1.35)


@functools.cache
def compile_row_squares(shape: tuple[int, ...], dtype: np.dtype) -> jax.stages.Compiled:
    def squares(result: jax.Array, expected: jax.Array) -> jax.Array:
        error = result.astype(jnp.float32) - expected
        return jnp.stack([jnp.square(array).sum(axis=-1) for array in (error, expected)])

    shapes = (jax.ShapeDtypeStruct(shape, each) for each in (dtype, jnp.float32))
    return jax.jit(squares).lower(*shapes).compile()


def row_squares(result: jax.Array, expected: jax.Array) -> np.ndarray:
    """[..., C] -> [2, ...]: the squared error and the squared reference of each row."""
    return np.asarray(compile_row_squares(result.shape, result.dtype)(result, expected))


def judge_rows(squares: np.ndarray, bound: float) -> str | None:
    worst = np.sqrt(squares[0] / squares[1]).max()
    return None if worst <= bound else f"relative error of {worst:.1e}"  # which NaN fails too


def judge_blocks(squares: np.ndarray, tolerance: float = TOLERANCE) -> str | None:
    """`squares` is [2, B, T, heads]."""
    # A few last rows join the block before, since one row's gradient may nearly cancel.
    starts = range(0, max(squares.shape[2] - BLOCK_TOKENS // 2, 1), BLOCK_TOKENS)
    error, size = np.add.reduceat(squares, starts, axis=2)
    # The floor serves blocks that are zero, in padding or by cancellation.
    relative = np.sqrt(error / np.maximum(size, 1e-6 * size.mean()))
    wrong = ~(relative <= tolerance)
    if not wrong.any():
        return None
    batch, block, head = np.argwhere(wrong)[0]
    return (
        f"{wrong.sum()} of {wrong.size} blocks are off, by up to {relative.max():.3g}; "
        f"the first is batch {batch}, head {head}, tokens from {block * BLOCK_TOKENS}"
    )


def judge_other_mask(squares: np.ndarray, rate: float) -> str | None:
    """Under another dropout mask, only the size of the difference can be checked."""
    distance, usual = np.sqrt(squares[0].sum() / squares[1].sum()), math.sqrt(2 * rate)
    if _OTHER_MASK_RANGE[0] <= distance / usual <= _OTHER_MASK_RANGE[1]:
        return None
    return f"off by {distance:.3g}, where another dropout mask explains {usual:.3g}"
