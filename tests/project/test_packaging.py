"""The package works away from the checkout, however it was installed: `make test-packaging`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.markdown import python_blocks

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).resolve().parents[2]
PYTHON = os.environ.get("JAX_GQA_PACKAGING_PYTHON", sys.executable)  # in CI, a free-threaded one

NATIVE_OR_FAIL = """
import warnings, jax_gqa
warnings.simplefilter("error", jax_gqa.FallbackWarning)
import sys, sysconfig
assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled()), "the GIL is on"
"""
PRINT_KERNEL_FOLDER = "from jax_gqa._core import native; print(native.kernel_source_folder())"


def run(*command, cwd):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "GIT_", "XLA_"))
    }
    done = subprocess.run(
        command, cwd=cwd, env={**inherited, "JAX_PLATFORMS": "cpu"}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def repository(tmp_path):
    """A new repository with the checkout's files, uncommitted changes included."""
    copy = tmp_path / "repository"
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    settings = ("-c", "user.name=test", "-c", "user.email=test@invalid", "-c", "commit.gpgsign=0")
    for command in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run("git", *settings, *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A virtual environment that gets only what the package declares."""
    folder = tmp_path_factory.mktemp("environment")
    run(PYTHON, "-m", "venv", ".", cwd=folder)
    return folder


def make_source(kind, repository, python):
    if kind == "git":
        return f"git+{repository.as_uri()}"
    run(sys.executable, "-m", "build", "--sdist", "--outdir", "sdist", cwd=repository)
    (sdist,) = (repository / "sdist").iterdir()
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", sdist, cwd=repository)
    (archive,) = (repository / "dist").iterdir()
    return archive


@pytest.mark.parametrize("kind", ["wheel_from_sdist", "git"])
def test_installed_package_runs_the_readme_example(kind, repository, environment, tmp_path):
    python = environment / "bin" / "python"
    run(python, "-m", "pip", "uninstall", "--yes", "jax-gqa", cwd=tmp_path)
    source = make_source(kind, repository, python)
    run(python, "-m", "pip", "install", "--no-compile", source, cwd=tmp_path)
    shutil.rmtree(repository)

    run(python, "-c", NATIVE_OR_FAIL + python_blocks(ROOT / "README.md")[0], cwd=tmp_path)
    run(python, "-m", "jax_gqa", "check", cwd=tmp_path)

    kernels = Path(run(python, "-c", PRINT_KERNEL_FOLDER, cwd=tmp_path))
    assert kernels.is_relative_to(environment.resolve())
    assert contents(kernels) == contents(ROOT / "xla_ffi" / "kernels")
    assert (kernels.parent / "py.typed").is_file()
