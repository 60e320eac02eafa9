"""Seeded choices, in three layers, so that neighbouring cases share what is slow to compile."""

import dataclasses
from collections.abc import Callable

import numpy as np

# Every kernel's tiles, blocks and dropout squares end on one of these.
EDGES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Enough keys for a decoding kernel to split them among many blocks.
LONG_EDGES = (1024, 2048, 4096)
# A variant's head size, and the one below it. Sizes in between are filled with zeros.
_HEAD_CLASSES = ((0, 64), (64, 96), (96, 128), (128, 192), (192, 256))
_WIDE_HEAD_CLASSES = ((256, 384), (384, 512))


class Die:
    def __init__(self, *seed):
        self.generator = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def one_in(self, count):
        return bool(self.generator.integers(count) == 0)

    def between(self, low, high):
        """Both ends included."""
        return int(self.generator.integers(low, high + 1))

    def length(self, most=EDGES[-1] + 1):
        """From 1 to `most`, and usually on or beside a tile's edge."""
        beside = [edge + step for edge in (2, *EDGES, *LONG_EDGES) for step in (-1, 0, 1)]
        if self.one_in(5):
            return self.between(1, most)
        return self.one_of(*(length for length in beside if length <= most))

    def lengths(self, batch, full):
        """One sequence is full, so that the results are never too few to have an RMS."""
        others = [self.one_of(0, *[self.length(full)] * 5) for _ in range(batch - 1)]
        return self.generator.permutation([full, *others]).tolist()


@dataclasses.dataclass(frozen=True)
class Dice:
    variant: Die  # for what a GPU kernel is compiled for: types, head sizes and features
    program: Die  # for what XLA compiles for: shapes and static options
    values: Die  # for what is traced

    def head_sizes(self, step=1, wide=True, widest=512):
        """(D, Dv), as multiples of `step`."""
        classes = _HEAD_CLASSES + _WIDE_HEAD_CLASSES * wide
        classes = [x for x in classes if x[1] <= widest]
        of_keys = self.variant.one_of(*classes, *classes[0:3:2])
        of_values = self.variant.one_of(*classes) if self.variant.one_in(5) else of_keys

        def size(below, full):
            odd = step * self.program.between(below // step + 1, full // step)
            return self.program.one_of(full, odd)

        first = size(*of_keys)
        is_same = of_keys == of_values and not self.program.one_in(4)
        return first, first if is_same else size(*of_values)

    def heads(self):
        """(N, K)"""
        kv_heads = self.program.one_of(1, 2, 2, 3)
        return kv_heads * self.program.one_of(1 + (kv_heads == 1), 2, 3, 4, 7), kv_heads


@dataclasses.dataclass(frozen=True)
class Trial:
    """What an operation's `draw` returns."""

    arguments: dict  # to print with a failure
    # Raises if a result is wrong. Its argument is a dict that the cases of one program share.
    # It may return an ending for the label under which the case is counted.
    check: Callable[[dict], str | None]
