"""Random calls of every operation, each held to the float64 reference. Exits non-zero on a fault.

A variant fixes the operation, the types and the features, and so the GPU kernels to compile. Each
of its programs fixes the shapes, and each of a program's draws has other lengths and values.
"""

import argparse
import collections
import contextlib
import itertools
import os
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from support import machines

from campaign import workers


def _case(text):
    variant, program, draw = map(int, text.split("."))
    return variant, program, draw


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    machines.add_options(
        parser,
        ("--seed", 0, "of every choice"),
        ("--variants", 110, "to try"),
        ("--programs", 8, "for each variant"),
        ("--draws", 3, "for each program"),
        ("--workers", os.cpu_count(), "processes, or 0 to stay in this one"),
        ("--seconds", 3600, "after which no case starts"),
        ("--near-misses", 0, "that may occur without failing the run"),
        ("--patience", 120, "seconds after which a worker's case has hung"),
    )
    parser.add_argument("--only", type=_case, metavar="V.P.D", help="run just this case")
    parser.add_argument(
        "--functions", action="store_true", help="try random score_mod and mask_mod functions"
    )
    return parser


class _Campaign:
    def __init__(self, options):
        self.options, self.start = options, time.monotonic()
        self.ran, self.lines = collections.Counter(), {"FAILED": [], "NEAR MISS": []}
        each = [*itertools.product(range(options.programs), range(options.draws))]
        first = workers.FIRST_OF_FUNCTIONS if options.functions else 0
        variants = [[(first + n, *case) for case in each] for n in range(options.variants)]
        self.waiting = collections.deque([[options.only]] if options.only else variants)
        self.planned = sum(map(len, self.waiting))
        self.lock = threading.Lock()

    def elapsed(self):
        return time.monotonic() - self.start

    def _next_variant(self):
        with self.lock:
            in_time = self.elapsed() < self.options.seconds
            return self.waiting.popleft() if self.waiting and in_time else None

    def _record(self, case, outcome, is_last):
        options, (label, verdict, details) = self.options, outcome
        again = f"python -m tests.campaign --on {options.on} --seed {options.seed} --only "
        with self.lock:
            self.ran[label] += 1
            if verdict in self.lines:
                self.lines[verdict].append(f"{verdict}: {again}{'.'.join(map(str, case))}")
                print(self.lines[verdict][-1])
                print(textwrap.indent(f"{label}: {details}", "  | "), flush=True)
            if is_last:
                print(f"{self.elapsed():5.0f} s {self.ran.total():6} cases  {label}", flush=True)

    def work(self):
        options = self.options
        kind = workers.Worker if options.workers else workers.ThisProcess
        with contextlib.closing(kind(options.on, options.seed, options.patience)) as worker:
            for cases in iter(self._next_variant, None):
                for case in cases:
                    if self.elapsed() < options.seconds:
                        self._record(case, worker.run(case), is_last=case == cases[-1])


def main(argv=None):
    campaign = _Campaign(_parser().parse_args(argv))
    if count := campaign.options.workers:
        with ThreadPoolExecutor(count) as pool:
            threads = [pool.submit(campaign.work) for _ in range(count)]
            try:
                for thread in threads:
                    thread.result()
            finally:
                campaign.options.seconds = 0  # stops the others after Ctrl-C
    else:
        campaign.work()
    print(*(f"{count:6}  {label}" for label, count in sorted(campaign.ran.items())), sep="\n")
    failed, near = campaign.lines.values()
    print(
        *near,
        *failed,
        f"{campaign.ran.total()} of {campaign.planned} cases ran in {campaign.elapsed():.0f} s: "
        f"{len(failed)} failed, and {len(near)} narrowly missed the bound",
        sep="\n",
        flush=True,
    )
    return 1 if failed or len(near) > campaign.options.near_misses or not campaign.ran else 0
