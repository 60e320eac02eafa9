"""Markers, devices and the fixtures that run a test on every back end."""

import gc
import os
import shutil
import sys

import jaxlib.version

# Before JAX and NumPy load: several test processes share one GPU and the cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling XLA's own code well takes most of the suite's time. A GPU's code would be slowed too.
# Later releases have dropped the older, quicker emitters, and abort on their flag.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        + " --xla_cpu_use_fusion_emitters=false" * jaxlib.version.__version__.startswith("0.10."),
    )

import jax
import pytest

pytest.register_assert_rewrite("support")

from support import backends  # noqa: E402

from jax_gqa._attention.backends import short  # noqa: E402
from jax_gqa._core import native  # noqa: E402
from jax_gqa._jit import compiler  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # JAX's caches grow large, and searching them took a twelfth of the time

MARKERS = {
    "gpu": "needs an NVIDIA GPU; without one it is skipped, or fails if JAX_GQA_REQUIRE_GPU=1",
    "nvrtc": "needs NVIDIA's compiler and headers, which exist only for Linux, but no GPU",
    "memcheck": "small GPU cases that cover every kernel variant, for compute-sanitizer",
    "large": "needs tens of GiB of GPU memory; runs only when -m names it",
    "cross_compiled": "needs JAX's CUDA plugin but no GPU; runs only when -m names it",
    "slow": "starts processes or runs whole programs; runs only when -m names it",
    "toolchains": "needs AMD's compilers and headers, or is slow; runs only when -m names it",
    "emulated": "runs the GPU kernels on the CPU, with g++; runs only when -m names it",
    "sanitized": "needs the build of `make test-sanitized`; runs only when -m names it",
}
ONLY_WHEN_NAMED = ("large", "slow", "cross_compiled", "toolchains", "emulated", "sanitized")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(config, items):
    for name in ONLY_WHEN_NAMED:
        if name not in config.getoption("markexpr"):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(name)])
            items[:] = [item for item in items if not item.get_closest_marker(name)]


@pytest.fixture(autouse=True)
def default_device(request):
    """Tests marked `gpu` run on the GPU, and all others on the CPU."""
    if request.node.get_closest_marker("nvrtc") and sys.platform != "linux":
        pytest.skip("NVIDIA's compiler needs Linux")
    try:
        device = jax.devices("cuda" if request.node.get_closest_marker("gpu") else "cpu")[0]
    except RuntimeError as error:
        if os.environ.get("JAX_GQA_REQUIRE_GPU") == "1":
            pytest.fail(f"JAX_GQA_REQUIRE_GPU=1, but JAX finds no GPU: {error}", pytrace=False)
        pytest.skip("no NVIDIA GPU")
    with jax.default_device(device):
        yield device


@pytest.fixture(autouse=True)
def build_for_a_sanitizer(monkeypatch):
    """JAX_GQA_UNDER_SANITIZER=1 sets kUnderSanitizer in the Hopper kernels."""
    if os.environ.get("JAX_GQA_UNDER_SANITIZER") == "1":
        source_of = compiler.specialised

        def specialised(name, *rest):
            is_hoppers = name.startswith(
                ("attention/sm90/", "attention/latent/", "attention/tf32/")
            )
            switch = "#define JAX_GQA_UNDER_SANITIZER\n" * is_hoppers
            return switch + source_of(name, *rest)

        monkeypatch.setattr(compiler, "specialised", specialised)


@pytest.fixture(params=backends.params(backends.EVERY))
def backend(request):
    """Each back end in turn. `backends.only(...)` on a test replaces the list."""
    with jax.enable_x64(request.param.dtype == "float64"):
        yield request.param


@pytest.fixture
def no_short_kernels(monkeypatch):
    """For tests of the other GPU kernels on many short sequences."""
    monkeypatch.setattr(short, "_MANY_TILES", float("inf"))


@pytest.fixture
def short_kernels(monkeypatch):
    """Small calls take them too, in so few blocks that each has several steps."""
    monkeypatch.setattr(short, "_MANY_TILES", 0)
    monkeypatch.setattr(short, "_most_parts", lambda *_: 2)


@pytest.fixture
def kernel_folder(tmp_path, monkeypatch):
    """An empty folder in place of the kernel sources, and an empty cache."""
    folder = tmp_path / "kernel sources"
    folder.mkdir()
    monkeypatch.setattr(native, "kernel_source_folder", lambda: folder)
    monkeypatch.setenv("JAX_GQA_CACHE_DIR", str(tmp_path / "cache"))
    return folder
