"""The ROCm handlers against the stand-in HIP runtime: several devices, and each way to fail."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from emulator import toolchain
from emulator.machine import emulated
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.gpu.emulation import mean_of_values

from jax_gqa._core import ffi
from jax_gqa._jit import compiler

pytestmark = pytest.mark.emulated

TESTS = Path(__file__).parents[1]
XLA_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def test_each_device_loads_and_launches_for_itself():
    mesh = jax.make_mesh((8,), ("batch",))
    with emulated() as machine:
        assert mean_of_values(NamedSharding(mesh, P("batch"))) == list(range(8))
    assert {device for _, device in machine.launches()} == set(range(8))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (lambda: b"not a binary", "hipModuleLoadData failed with hipErrorInvalidImage"),
        (
            lambda: toolchain.build("probes.cu", {}, "gfx942", folder=toolchain.NATIVE).image,
            "hipModuleGetFunction for jax_gqa_decode failed with hipErrorNotFound",
        ),
    ],
    ids=["no_code", "other_kernels"],
)
def test_a_failed_load_is_an_exception(image, message):
    def build(*arguments):
        return dataclasses.replace(toolchain.build(*arguments), key=message, image=image())

    with emulated(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "build", build)
        with pytest.raises(XLA_ERRORS, match=message):
            mean_of_values()
    with emulated():
        assert mean_of_values() == list(range(8))


def test_a_binary_for_another_architecture_is_refused():
    message = "compiled for gfx950, but this GPU is gfx942"
    with emulated("gfx942", compiled_for="gfx950"), pytest.raises(XLA_ERRORS, match=message):
        mean_of_values()


def test_a_failed_launch_is_an_exception(monkeypatch):
    emit = ffi.call

    def asking_for_too_much(*arguments, **options):
        *others, attributes = arguments
        return emit(*others, attributes | {"shared_bytes": np.int32(65537)}, **options)

    monkeypatch.setattr(ffi, "call", asking_for_too_much)
    message = "hipModuleLaunchKernel failed with hipErrorInvalidValue: too much shared memory"
    with emulated(), pytest.raises(XLA_ERRORS, match=message):
        mean_of_values()


def error_in_a_new_process(preparation, **environment):
    """The handlers open the runtime once in a process."""
    program = f"""
from emulator import machine
from support.gpu.emulation import mean_of_values
{preparation}
with machine.lowering_for("gfx942"):
    mean_of_values()
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    return result.stderr


def test_a_missing_symbol_is_an_exception():
    error = error_in_a_new_process("machine.runtime('-DhipModuleLaunchKernel=renamed')")
    assert "the HIP runtime lacks hipModuleLaunchKernel" in error


def test_a_library_that_does_not_load_is_an_exception(tmp_path):
    """Empty files hide the real runtime, which comes with its headers."""
    for suffix in ("", *(f".{major}" for major in range(30))):
        (tmp_path / f"libamdhip64.so{suffix}").touch()
    search_path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert "the HIP runtime did not load" in error_in_a_new_process("", LD_LIBRARY_PATH=search_path)
