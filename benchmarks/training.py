"""Checks and times attention's training cases on a GPU, beside cuDNN and FlashAttention-3.

A time is the sum of all GPU kernels of one jitted call, as the median of interleaved rounds. The
ratio is the fastest peer's time divided by ours. A case that measures the cost of an option is
compared with our own run of a baseline case instead. Exits non-zero if ours fails or is wrong.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from benchmarks import contenders, report, timing
from benchmarks.cases import TRAINING_CASES, Case
from benchmarks.comparison import BASELINE, Builder, Comparison, Compiler, Row
from benchmarks.contenders import OURS, PEERS


def run(
    cases: Sequence[Case],
    builders: Mapping[str, Builder],
    *,
    rounds: int,
    json_path: Path,
    clock: timing.Clock = timing.kernel_clock,
) -> bool:
    """Prints the table, writes the JSON file, and returns whether all of our results were right."""
    machine = report.describe_machine()
    print(f"{machine['card']}, jax {jax.__version__}. Compiling...", end=" ", flush=True)
    start = time.perf_counter()
    # All compiling ends before any timing starts, because the compiler runs kernels too.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        compiler = Compiler(pool)
        comparisons = [Comparison(case, builders, compiler) for case in cases]
    print(f"{time.perf_counter() - start:.0f} s", flush=True)

    rows: list[Row] = []
    for comparison in comparisons:
        for row in comparison.rows(rounds, clock):
            if not rows or list(row.entries) != list(rows[-1].entries):
                print(f"\n{report.header(row.entries)}")
            rows.append(row)
            print(*report.lines(row), sep="\n", flush=True)
            report.write_json(json_path, machine, rows)  # a later crash loses nothing
    print("", *report.absences(rows), sep="\n")
    print(f"Wrote {json_path} after {time.perf_counter() - start:.0f} s")
    ours = (row.entries[name] for row in rows for name in (OURS, BASELINE) if name in row.entries)
    return all(entry.status == "ok" for entry in ours)


def _names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument(
        "--cases",
        type=_names_from(TRAINING_CASES),
        default=list(TRAINING_CASES),
        help=f"comma-separated, from {', '.join(TRAINING_CASES)} (default: all)",
    )
    parser.add_argument(
        "--peers",
        type=_names_from(PEERS),
        default="cudnn,fa3",
        help=f"comma-separated, from {', '.join(PEERS)}; '' for none (default: %(default)s)",
    )
    parser.add_argument("--rounds", type=int, default=6, help="default: %(default)s")
    parser.add_argument(
        "--json", type=Path, default="benchmark-results.json", help="default: %(default)s"
    )
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {options.rounds}")
    if jax.default_backend() != "gpu":
        parser.error(f"this benchmark needs an NVIDIA GPU, but JAX runs on {jax.default_backend()}")
    all_right = run(
        [TRAINING_CASES[name] for name in options.cases],
        {OURS: contenders.ours, **{name: PEERS[name] for name in options.peers}},
        rounds=options.rounds,
        json_path=options.json,
    )
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
