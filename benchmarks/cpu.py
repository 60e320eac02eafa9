"""Times the CPU kernels beside PyTorch's fused CPU attention: `python -m benchmarks.cpu`.

Needs `pip install torch==2.13.0`. Both get the same numbers, each in its own preferred layout.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import jax_gqa
from jax_gqa._runtime import native

BATCH, LENGTH, HEADS, KV_HEADS, HEAD_DIM = 1, 2048, 8, 2, 64
RESULTS = ("output", "dq", "dk", "dv")
TOLERANCE = 2e-6  # RMS error over the RMS of the float64 result

Run = Callable[[], Sequence[Any]]  # returns [B, T, N, D] arrays in the order of RESULTS


@dataclasses.dataclass(frozen=True)
class Timing:
    median_ms: float
    best_ms: float
    cpu_ms: float  # median, summed over threads


def our_run(arrays: Sequence[np.ndarray], backward: bool) -> Run:
    attend = functools.partial(jax_gqa.attention, is_causal=True, implementation="native")

    @jax.jit
    def step(*operands: jax.Array) -> Sequence[jax.Array]:
        *inputs, cotangent = operands
        output, pullback = jax.vjp(attend, *inputs)
        return (output, *pullback(cotangent)) if backward else (output,)

    operands = jax.device_put(arrays, jax.devices("cpu")[0])
    return lambda: jax.block_until_ready(step(*operands))


def torch_run(arrays: Sequence[np.ndarray], backward: bool, backend: SDPBackend) -> Run:
    *inputs, cotangent = (torch.from_numpy(array).transpose(1, 2).contiguous() for array in arrays)
    for tensor in inputs:
        tensor.requires_grad_(backward)

    def run() -> Sequence[torch.Tensor]:
        with sdpa_kernel(backend):
            output = torch.nn.functional.scaled_dot_product_attention(
                *inputs, is_causal=True, enable_gqa=True
            )
        grads = torch.autograd.grad(output, inputs, cotangent) if backward else ()
        return [tensor.detach().transpose(1, 2) for tensor in (output, *grads)]

    return run


def check(contender: str, results: Sequence[Any], expected: Sequence[Any]) -> None:
    for name, result, reference in zip(RESULTS, results, expected, strict=False):
        reference = np.asarray(reference)
        error = np.linalg.norm(np.asarray(result) - reference) / np.linalg.norm(reference)
        if not error <= TOLERANCE:
            raise SystemExit(f"{contender}: {name} differs from float64 by {error:.1e}")


def time_interleaved(runs: Mapping[str, Run], rounds: int) -> dict[str, Timing]:
    wall: dict[str, list[float]] = {name: [] for name in runs}
    cpu: dict[str, list[float]] = {name: [] for name in runs}
    for index in range(rounds):
        for name in reversed(list(runs)) if index % 2 else runs:
            time.sleep(0.05)  # the other contender's threads spin for a while after their work
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            runs[name]()
            wall[name].append(1e3 * (time.perf_counter() - wall_start))
            cpu[name].append(1e3 * (time.process_time() - cpu_start))
    median = statistics.median
    return {name: Timing(median(wall[name]), min(wall[name]), median(cpu[name])) for name in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="timed calls of each contender")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    random = np.random.default_rng(0)
    arrays = [
        random.standard_normal((BATCH, LENGTH, heads, HEAD_DIM), np.float32)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)  # q, k, v and the output's cotangent
    ]
    expected = torch_run([array.astype(np.float64) for array in arrays], True, SDPBackend.MATH)()

    setup = (
        f"float32, causal, B={BATCH} T={LENGTH} N={HEADS} K={KV_HEADS} D={HEAD_DIM}; "
        f"jax {jax.__version__} with {native.extension().cpu_instruction_set()} kernels; "
        f"torch {torch.__version__} with {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads"
    )
    print(f"{setup}\n\n{'':32}{'median ms':>10}{'best ms':>10}{'CPU ms':>10}")
    report: dict[str, Any] = {"setup": setup}
    for title, backward in (("forward", False), ("forward + backward", True)):
        runs = {
            "jax_gqa": our_run(arrays, backward),
            "PyTorch": torch_run(arrays, backward, SDPBackend.FLASH_ATTENTION),
        }
        for name, run in runs.items():
            check(name, run(), expected)
        timings = time_interleaved(runs, options.rounds)
        rows = {name: dataclasses.astuple(timing) for name, timing in timings.items()}
        rows["speed-up"] = tuple(np.divide(rows["PyTorch"], rows["jax_gqa"]))
        for name, figures in rows.items():
            print(f"{title:22}{name:10}" + "".join(f"{figure:10.2f}" for figure in figures))
        report[title] = {name: dataclasses.asdict(timing) for name, timing in timings.items()}
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
