"""`python -m jax_gqa check` passes on a working machine, and fails when it should."""

import os
import subprocess
import sys

import jax
import jax.extend.backend
import numpy as np
import pytest
from support import backends

import jax_gqa
from jax_gqa._attention import lowering
from jax_gqa._cli import check
from jax_gqa._cli.main import main
from jax_gqa._runtime.errors import NoKernelError


def restrict(monkeypatch, platform, dtypes, head_dims, devices=1):
    local_devices = jax.local_devices
    monkeypatch.setattr(jax, "local_devices", lambda **x: local_devices(**x)[:devices])
    clients = {platform: jax.extend.backend.backends()[platform]}
    monkeypatch.setattr(jax.extend.backend, "backends", lambda: clients)
    monkeypatch.setattr(check, "_DTYPES", dtypes)
    monkeypatch.setattr(check, "_HEAD_DIMS", head_dims)


@pytest.fixture
def run_with(monkeypatch, capsys):
    """Checks two CPU variants with `attention` replaced, and returns (status, what is printed)."""
    restrict(monkeypatch, "cpu", [backends.BFLOAT16], [64])
    real = jax_gqa.attention

    def run(fault):
        monkeypatch.setattr(jax_gqa, "attention", lambda *x, **options: fault(real, *x, **options))
        return main(["check"]), capsys.readouterr().out

    return run


def run_command(**variables):
    return subprocess.run(
        [sys.executable, "-m", "jax_gqa", "check"],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **variables},
        capture_output=True,
        text=True,
    )


def test_passes_on_the_cpu():
    finished = run_command(JAX_NUM_CPU_DEVICES="4", XLA_FLAGS="--xla_backend_optimization_level=0")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert f"jax_gqa {jax_gqa.__version__}, jax {jax.__version__}" in finished.stdout
    assert lowering.kernel_name("cpu", np.float32, 64) in finished.stdout
    assert "16 of 16 kernel variants match" in finished.stdout
    assert "5 of 5 runs on several devices match" in finished.stdout


def test_a_bad_instruction_set_is_named_without_a_traceback():
    finished = run_command(JAX_GQA_CPU_ISA="sse")
    assert finished.returncode == 2
    assert "error: JAX_GQA_CPU_ISA is 'sse'; it must be avx512" in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize("variable", ["JAX_GQA_TARGET", "JAX_GQA_KERNELS"])
def test_a_bad_gpu_variable_is_named(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "hopper")
    assert main(["check"]) == 2
    assert f"error: {variable} must be" in capsys.readouterr().err


def test_fails_when_a_shard_does_not_know_its_place(monkeypatch, capsys):
    restrict(monkeypatch, "cpu", [backends.BFLOAT16], [64], devices=3)
    real = jax_gqa.attention

    def without_names(*arrays, axis_name=None, layout=None, batch_axis_name=None, **options):
        return real(*arrays, **options)

    monkeypatch.setattr(jax_gqa, "attention", without_names)
    monkeypatch.setattr(jax_gqa, "ring_attention", without_names)
    status, printed = main(["check"]), capsys.readouterr().out
    assert status == 1
    assert "2 of 2 kernel variants match" in printed
    assert "jit over batch and heads: ok" in printed
    assert printed.count("MISMATCH: output") == 4


@pytest.mark.gpu
def test_passes_on_the_gpu(monkeypatch, capsys):
    restrict(monkeypatch, "cuda", [backends.BFLOAT16, backends.FLOAT64], [128])
    status, printed = main(["check"]), capsys.readouterr().out
    assert status == 0, printed
    assert "NVRTC 1" in printed
    assert "float64  D=128 plain JAX" in printed
    assert "2 of 2 kernel variants match" in printed


def test_fails_on_another_dropout_mask(run_with):
    status, printed = run_with(
        lambda attend, *x, **options: attend(*x, dropout_offset=1, **options)
    )
    assert status == 1
    assert "MISMATCH: output" in printed
    assert "1 of 2 kernel variants match" in printed


def test_fails_on_one_wrong_gradient(run_with):
    status, printed = run_with(
        lambda attend, q, k, v, **options: attend(q, jax.lax.stop_gradient(k), v, **options)
    )
    assert status == 1
    assert "MISMATCH: dk 1.0e+00 (" in printed


def test_fails_on_nan(run_with):
    status, printed = run_with(lambda attend, *x, **options: attend(*x, **options) * np.nan)
    assert status == 1
    assert "MISMATCH: output nan" in printed


def test_fails_and_goes_on_when_a_kernel_cannot_be_built(run_with):
    def fail(*_, **__):
        raise jax_gqa.KernelError("the compiler is broken")

    status, printed = run_with(fail)
    assert status == 1
    assert printed.count("FAILED: the compiler is broken") == 2


def test_fails_when_there_is_no_kernel_to_check(monkeypatch, capsys):
    def refuse(*_):
        raise NoKernelError("the extension is missing")

    monkeypatch.setattr(lowering, "kernel_name", refuse)
    assert main(["check"]) == 1
    assert "plain JAX: the extension is missing" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [[], ["unknown"]])
def test_needs_a_command(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: python -m jax_gqa" in capsys.readouterr().err
