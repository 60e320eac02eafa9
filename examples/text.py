"""The demo's text: the Python language reference, which comes with Python for `help()`."""

from pydoc_data.topics import topics

import numpy as np


def encode(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)


def decode(tokens: np.ndarray) -> str:
    return tokens.astype(np.uint8).tobytes().decode("ascii")


def load() -> tuple[np.ndarray, np.ndarray]:
    """(training tokens, held-out tokens). No paragraph is in both, though topics repeat them."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    distinct = list(dict.fromkeys(paragraphs))
    held_out = distinct[::16]
    del distinct[::16]
    return encode("\n".join(distinct)), encode("\n".join(held_out))


def draw_batch(
    tokens: np.ndarray, batch: int, context: int, rng: np.random.Generator
) -> np.ndarray:
    """[batch, context + 1]: runs of tokens from random places."""
    starts = rng.integers(len(tokens) - context, size=(batch, 1))
    return tokens[starts + np.arange(context + 1)]
