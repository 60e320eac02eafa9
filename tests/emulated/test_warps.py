"""NVIDIA's side of the emulator itself: its instructions, and that it notices what it claims to."""

import ctypes

import jax.numpy as jnp
import numpy as np
import pytest
from emulator import cuda_driver, machine, toolchain

pytestmark = pytest.mark.emulated

SHARED_BYTES = 9 << 10


def run(kernel, data=(0,), choice=0, *, blocks=1, threads=32, mapped=None):
    """Launches a kernel in probes.cu, and returns what it made of the words in `data`."""
    machine.Machine("sm_90a").reorder(0)
    driver, pointer = cuda_driver.load(), ctypes.c_void_p
    binary = toolchain.build("probes.cu", {}, "sm_90a", folder=toolchain.NATIVE / "nvidia")
    data, room = np.array(data, np.uint32), np.zeros(32, np.uint64)
    probe = room[-room.ctypes.data % 64 // 8 :]
    probe[16:18] = data.ctypes.data, choice
    if mapped is not None:  # [rows, bytes], swizzled over its whole width
        sizes, box = np.uint64(mapped.shape[::-1]), np.uint32(mapped.shape[::-1])
        steps, swizzle = np.uint32([1, 1]), 1 + mapped.shape[1] // 64
        arrays = (pointer(x.ctypes.data) for x in (mapped, sizes, sizes, box, steps))
        encode = driver.cuTensorMapEncodeTiled
        assert not encode(pointer(probe.ctypes.data), 0, 2, *arrays, 0, swizzle, 0, 0)
    stream, arguments = ctypes.byref(ctypes.c_int(0)), (pointer * 1)(probe.ctypes.data)
    module, function, cause = pointer(), pointer(), ctypes.c_char_p()
    if status := (
        driver.cuModuleLoadData(ctypes.byref(module), binary.image)
        or driver.cuModuleGetFunction(ctypes.byref(function), module, kernel.encode())
        or driver.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, SHARED_BYTES, stream, arguments, None
        )
    ):
        driver.cuGetErrorString(status, ctypes.byref(cause))
        raise RuntimeError(cause.value.decode())
    return data


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("dtype", [np.float32, jnp.float8_e4m3fn], ids=["tf32", "e4m3"])
def test_a_product_with_what_tma_has_swizzled(dtype, width):
    """The added 2^-11 is below the last bit of both types."""
    depth, draw = 32 // np.dtype(dtype).itemsize, np.random.default_rng(0).integers
    a, b = draw(-9, 9, (64, depth)), draw(-9, 9, (16, depth * width // 32))
    left = (a * (1 + 2**-11)).astype(dtype).view(np.uint32)
    data = np.concatenate([left.ravel(), np.zeros(64 * 16, np.uint32)])
    choice, mapped = width + 256 * (dtype == np.float32), b.astype(dtype).view(np.uint8)
    result = run("product", data, choice, threads=128, mapped=mapped)[512:].view(np.float32)
    np.testing.assert_array_equal(result.reshape(64, 16), a @ b[:, -depth:].T)


def test_a_store_to_a_peer_is_nan_until_it_is_waited_for():
    words = np.arange(64)
    np.testing.assert_array_equal(run("swap", words, blocks=2), np.roll(words, 32))
    assert np.isnan(run("swap", words, 1, blocks=2).view(np.float32)).all()


@pytest.mark.parametrize(
    ("kernel", "launch", "cause"),
    [
        (
            "swap",
            {"data": range(64), "choice": 2, "blocks": 2},
            r"block 1, warps 0: .* at byte 8192, .* and 4 bytes, at probes.cu:\d+ < probes",
        ),
        ("swap", {"blocks": 3}, "an invalid cluster size"),
        ("swap", {"threads": 64, "blocks": 2}, "launch bounds"),
        ("write_to_ended_block", {"blocks": 2}, "a block that has ended"),
        ("ask_for_too_many_registers", {"threads": 384}, "warps 11: 240 registers"),
        ("spin", {}, "a deadlock\n.*spinning at probes.cu"),
        ("skip_vote", {}, r"both vote and bar.warp \(block 0, thread 7\)"),
        ("write_shared", {"choice": SHARED_BYTES // 4}, "outside shared memory .* at probes.cu"),
        ("use_unknown_instruction", {}, "no model of this pmevent"),
    ],
)
def test_a_fault_is_an_error(kernel, launch, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(kernel, **launch)
    run("write_shared", choice=SHARED_BYTES // 4 - 1)


def test_an_endless_loop_is_an_error(monkeypatch):
    monkeypatch.setenv("JAX_GQA_EMULATOR_SECONDS", "0.05")
    with pytest.raises(RuntimeError, match=r"still running .* at probes\.cu"):
        run("loop")
