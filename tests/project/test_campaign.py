"""A short campaign, and that the campaign catches faults that are planted."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from campaign import cases, command, verdicts, workers
from support import backends
from support.attention import accuracy
from support.attention.problems import make

from jax_gqa._attention import mask
from jax_gqa._attention.backends import short, sm90

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_short_campaign():
    arguments = shlex.split("-m tests.campaign --variants 10 --programs 1 --draws 2 --workers 1")
    ended = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "20 of 20 cases" in ended.stdout
    assert all(f"  {name} " in ended.stdout for name, _ in cases.OPERATIONS)


def test_a_planted_fault_is_caught_and_its_line_repeats_it(monkeypatch, capsys):
    bounds_table = mask.bounds_table

    def without_the_last_key(*arguments, **options):
        return bounds_table(*arguments, **options) - np.int32([0, 1, 0, 0])

    def failures(arguments):
        status = command.main([*arguments, "--workers", "0"])
        found = re.findall(r"FAILED: (.*)\n((?:  \| .*\n)+)", capsys.readouterr().out)
        assert status == bool(found)
        return found

    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # other tests need theirs
    with monkeypatch.context() as patch:
        patch.setattr(mask, "bounds_table", without_the_last_key)
        line, details = failures(shlex.split("--seed 3 --variants 1 --programs 1 --draws 2"))[-1]
        again = shlex.split(line.removeprefix("python -m tests.campaign"))
        assert again[-1] == "0.0.1"
        assert failures(again) == [(line, details)]
    assert not failures(again)


@pytest.mark.parametrize(("variant", "is_short"), [(8, True), (9, False)])
def test_some_small_cases_count_as_large(monkeypatch, variant, is_short):
    seen = []

    def check(problem):
        query, key = (problem.inputs[name].swapaxes(-3, -2) for name in ("query", "key"))
        one_head = SimpleNamespace(query=query[0, :1], key=key[0, :1], stream=None)
        seen.append((short.is_large_batch(one_head), sm90._MANY_ROWS))

    monkeypatch.setattr(accuracy, "check", check)
    assert all(cases.run("cpu", 0, (variant, n, 0)).verdict == "passed" for n in range(4))
    assert seen == [(is_short, 0)] * 4


def test_a_crash_costs_one_case(monkeypatch, capsys, tmp_path):
    (tmp_path / "crashing.py").write_text(
        "import os\nfrom campaign.workers import Outcome\n"
        "def run(machine, seed, case, patience):\n"
        "    return Outcome('later') if case[-1] else os._exit(9)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "_run", importlib.import_module("crashing").run)
    monkeypatch.setattr(workers, "_start", len)  # so that the workers need not load JAX
    assert command.main(shlex.split("--variants 1 --programs 1 --draws 2 --workers 1")) == 1
    shown = capsys.readouterr().out
    assert "--only 0.0.0\n  | crash: its process died" in shown
    assert re.search(r"2 of 2 cases .*: 1 failed", shown)


def test_only_a_small_error_is_a_near_miss():
    problem = make(backends.CPU, B=1, T=33, N=2, K=1)
    results = problem.run()
    exact = accuracy.reference.attention(problem.inputs, problem.cotangents, problem.options)[0]

    def verdict(error):
        output = np.float32(exact["output"] * (1 + error))
        with verdicts.collecting_near_misses() as near:
            failed = accuracy.faults(problem, results | {"output": output})
        return "failed" if failed else "near" if near else "passed"

    assert [*map(verdict, [0, 2.5e-6, 1e-4, np.nan])] == ["passed", "near", "failed", "failed"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_free_host_memory_holds_nan():
    np.zeros(2**12, np.float32).fill(1)
    with cases.free_memory_as_nan("cpu"):
        assert np.isnan(np.empty(2**12, np.float32)).all()
