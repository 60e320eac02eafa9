"""Reads what a compiled program does on each device."""

import contextlib
import re

import jax

_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
_KERNEL = re.compile(r'custom_call_target="jax_gqa_(?:attention|portable|short|tf32)_(\w+)_v\d+".*')


def collectives(text):
    """The kinds of communication in the program."""
    return set(_COLLECTIVE.findall(text))


def _shapes(text):
    return [tuple(map(int, x.split(","))) for x in re.findall(r"\w\[([\d,]+)\]", text)]


def gathered_shapes(text):
    results = re.findall(r" = (.*) all-gather(?:-start)?\(", text)
    return {shape for result in results for shape in _shapes(result)}


def kernel_calls(text):
    """For each kernel call, its kind and the per-device shape of each operand by name."""
    calls = []
    for match in _KERNEL.finditer(text):
        names = re.search(r'buffers = \\?"([\w,]+)', match[0])[1].split(",")
        operands = re.search(r"operand_layout_constraints=\{(.*?\})\}", match[0])[1]
        calls.append((match[1], dict(zip(names, _shapes(operands), strict=False))))
    return calls


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, _seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
