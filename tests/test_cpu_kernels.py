"""What only the CPU kernels have: instruction sets, threads and their own 16-bit conversions."""

import hashlib
import multiprocessing
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import accuracy, backends, problems

from jax_gqa._runtime import native

NARROWEST_FIRST = ("generic", "avx2", "avx512")

# Calls a function of this module with the given environment variables.
InNewProcess = Callable[..., Any]


@pytest.fixture
def in_new_process(monkeypatch: pytest.MonkeyPatch) -> InNewProcess:
    """A process reads the variables once. It is also the only way out of a deadlock."""

    def call(function: Callable[[], Any], **variables: str) -> Any:
        for name, value in {"JAX_PLATFORMS": "cpu", **variables}.items():
            monkeypatch.setenv(name, value)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply_async(function).get(timeout=600)

    return call


def instruction_set() -> str:
    return native.extension().cpu_instruction_set()


def widest_supported() -> str:
    if platform.machine() != "x86_64":
        return "generic"
    if not Path("/proc/cpuinfo").exists():
        pytest.skip("the processor's features are not listed")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if not {"avx2", "fma"} <= flags:
        return "generic"
    return "avx512" if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags else "avx2"


def ragged_problems() -> Iterator[problems.Problem]:
    """Sizes that leave a remainder at every vector width and in every patch of the product."""
    for backend in backends.ALL_CPU:
        yield problems.make(backend, T=119, S=203, D=61, Dv=83, return_residual=True)
        yield problems.make(
            backend,
            T=200,
            D=18,
            Dv=5,
            local_window_size=(75, 6),
            query_seq_lengths=[200, 97],
            key_value_seq_lengths=[171, 9],
            **problems.DROPOUT,
        )


def check_accuracy() -> str:
    for problem in ragged_problems():
        with jax.enable_x64(problem.backend.dtype == np.float64):
            accuracy.check(problem)
    return instruction_set()


@pytest.mark.parametrize("name", NARROWEST_FIRST)
def test_instruction_set_matches_the_reference(in_new_process: InNewProcess, name: str) -> None:
    if NARROWEST_FIRST.index(name) > NARROWEST_FIRST.index(widest_supported()):
        pytest.skip(f"this processor lacks {name}")
    assert in_new_process(check_accuracy, JAX_GQA_CPU_ISA=name) == name


@pytest.mark.parametrize("limit", ["", "avx512"])
def test_the_processor_limits_the_choice(in_new_process: InNewProcess, limit: str) -> None:
    assert in_new_process(instruction_set, JAX_GQA_CPU_ISA=limit) == widest_supported()


def error_of_a_call() -> str:
    try:
        problems.make(backends.CPU).run()
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return "no error"


def test_unknown_instruction_set_is_an_error(in_new_process: InNewProcess) -> None:
    complaint = "JAX_GQA_CPU_ISA is 'sse9'; it must be avx512, avx2 or generic"
    assert complaint in in_new_process(error_of_a_call, JAX_GQA_CPU_ISA="sse9")
    with pytest.raises(ValueError, match=complaint):
        in_new_process(instruction_set, JAX_GQA_CPU_ISA="sse9")


def digests_of_repeated_runs() -> set[str]:
    """One KV head, so that all threads add into the same dk and dv."""
    problem = problems.make(backends.CPU, B=1, T=700, K=1, is_causal=True, **problems.DROPOUT)
    runs = (b"".join(array.tobytes() for array in problem.run().values()) for _ in range(4))
    return {hashlib.sha256(run).hexdigest() for run in runs}


def test_bits_depend_on_neither_the_run_nor_the_threads(in_new_process: InNewProcess) -> None:
    # PJRT_NPROC sets the size of XLA's thread pool.
    serial = in_new_process(digests_of_repeated_runs, PJRT_NPROC="1")
    assert len(serial) == 1
    assert in_new_process(digests_of_repeated_runs, PJRT_NPROC="8") == serial


def compare_concurrent_calls_with_single_ones() -> None:
    """Four devices each make six independent calls, which XLA runs on the pool's own threads."""
    jax.config.update("jax_num_cpu_devices", 4)
    tokens = np.random.default_rng(0).standard_normal((4, 6, 1, 300, 2, 32), np.float32)
    gradient = jax.grad(lambda x: jnp.sin(backends.CPU.attention(x, x, x)).sum())
    together = jax.pmap(lambda calls: jnp.stack([gradient(x) for x in calls]))
    one_by_one = [[jax.jit(gradient)(x) for x in calls] for calls in tokens]
    for _ in range(5):
        np.testing.assert_allclose(together(tokens), one_by_one, atol=1e-5)


def test_more_calls_than_threads_do_not_deadlock(in_new_process: InNewProcess) -> None:
    in_new_process(compare_concurrent_calls_with_single_ones, PJRT_NPROC="4")


@pytest.mark.parametrize("dtype", [backends.BFLOAT16, backends.FLOAT16], ids=str)
@pytest.mark.parametrize("quarters", range(4))
def test_every_16_bit_value_is_read_and_rounded_exactly(dtype: np.dtype, quarters: int) -> None:
    """Four equal weights on each value and its neighbour give the points between, ties included."""
    bits = np.arange(2**16, dtype=np.uint16).reshape(256, 1, 1, 256)
    value = np.concatenate([bits + np.uint16(key < quarters) for key in range(4)], 1).view(dtype)
    key = np.zeros((256, 4, 1, 1), dtype)
    output = np.asarray(backends.CPU.attention(key[:, :1], key, value))

    with np.errstate(invalid="ignore"):
        wide = value.astype(np.float64)
        expected = wide.mean(axis=1, keepdims=True).astype(dtype).astype(np.float64)
    # bfloat16 spans all of float32: XLA flushes its subnormals, and the largest sums overflow.
    size = np.abs(wide)
    at_the_limits = ((size > 0) & (size < 2.0**-124)) | (np.isfinite(size) & (size >= 2.0**126))
    checked = ~at_the_limits.any(axis=1, keepdims=True)
    np.testing.assert_array_equal(output.astype(np.float64)[checked], expected[checked])


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_nan_outside_the_padding_is_not_hidden(name: str) -> None:
    problem = problems.make(backends.CPU, B=1, T=1, N=1, K=1)
    problem.inputs[name][0, 0, 0, 0] = np.nan
    results = problem.run()
    assert np.isnan(results["output"]).any()
    assert np.isnan(results["query_grad"]).all()
