"""`python -m jax_gqa compile` prints a row for each kernel, and fails when it should."""

import errno
import functools
import os
import re
import stat
import threading

import jax
import jax.numpy as jnp
import pytest
from support.gpu import amd_compilers

import jax_gqa
from jax_gqa.__main__ import main
from jax_gqa._cli import precompile
from jax_gqa._jit import compiler, disk_cache

pytestmark = pytest.mark.nvrtc

SOURCE = """
static_assert(jax_gqa::kFloats > 0, "no floats");
extern "C" __global__ void pick(float* x, int chosen) {
  float kept[jax_gqa::kFloats];
  for (int i = 0; i < jax_gqa::kFloats; ++i) kept[i] = x[i];
  *x = 0;
  x[1] = kept[chosen];
}
"""


@pytest.fixture
def run_with(kernel_folder, monkeypatch, capsys):
    """Runs the command on small kernels, given as label=(floats, shared bytes)."""
    (kernel_folder / "pick.cu").write_text(SOURCE)

    def run(arguments, **kernels):
        def common_kernels(target):
            for label, (floats, shared_bytes) in kernels.items():
                build = functools.partial(compiler.build, "pick.cu", {"floats": floats}, target)
                yield label, build, shared_bytes

        monkeypatch.setattr(precompile, "common_kernels", common_kernels)
        return main(["compile", *arguments.split()]), *capsys.readouterr()

    return run


def test_fills_the_cache_and_prints_a_table_for_each_target(run_with):
    status, printed, _ = run_with("--target sm_80 sm_90 --target sm_80", a=(1, 0), b=(300, 1024))
    assert status == 0
    assert re.findall(r"^(\w+), by NVRTC", printed, re.M) == ["sm_80", "sm_90a"]
    rows = re.findall(r"^  (\w) +[1-9]\d* +(\d+) +(\d+)$", printed, re.M)
    assert rows == [("a", "0", "0"), ("b", "1200", "1024")] * 2
    assert len(list(disk_cache.folder().rglob("*.bin"))) == 4


def usual_calls(size):
    """New functions, which JAX has not lowered yet, with the types of their arguments."""

    def tokens(batch, length):
        return [jax.ShapeDtypeStruct((batch, length, x, size), jnp.bfloat16) for x in (32, 8, 8)]

    def loss(*arrays):
        return jax_gqa.attention(*arrays, is_causal=True).astype(jnp.float32).sum()

    def caches():
        sizes, table = (8, size, jnp.bfloat16), jnp.zeros((8, 256), jnp.int32)
        paged = jax_gqa.PagedKVCache.create(2048, 16, *sizes, page_table=table)
        return jax_gqa.KVCache.create(8, 4096, *sizes), paged

    for length in 512, 2048, 8192:
        yield jax.value_and_grad(loss, (0, 1, 2)), tokens(4, length)
    for cache in jax.eval_shape(caches):
        for length in 1, 8, 2048:
            yield functools.partial(jax_gqa.cached_attention), (*tokens(8, length), cache)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_it_covers_what_usual_calls_compile_as_they_are_lowered(target, monkeypatch):
    sources = []

    def build(_, source, target, folder):
        sources.append(source)
        return compiler.Binary("", target, b"", "")

    monkeypatch.setenv("JAX_GQA_TARGET", target)
    monkeypatch.setattr(compiler, "_build", build)
    for _, build_one, _ in precompile.common_kernels(target):
        build_one()
    common = set(sources)
    for function, types in (*usual_calls(64), *usual_calls(128)):
        sources.clear()
        jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
        assert sources and common.issuperset(sources), types[0].shape


@pytest.mark.parametrize("blocked", ["file/cache", "file", "folder"])
def test_fails_when_the_cache_cannot_be_made(run_with, tmp_path, monkeypatch, blocked):
    (tmp_path / "folder").mkdir()
    for file in ("file", "folder/kernels"):  # which even root cannot use as folders
        (tmp_path / file).touch(mode=0o644)
    monkeypatch.setenv("JAX_GQA_CACHE_DIR", str(tmp_path / blocked))
    status, printed, errors = run_with("--target sm_80", a=(1, 0))
    assert status == 1 and "compiled into" not in printed
    assert f"error: cannot save kernels in {tmp_path / blocked}: [Errno 17] File exists" in errors


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_an_unwritable_cache_fails_only_if_it_lacks_a_kernel(run_with, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    assert run_with("--target sm_80", a=(1, 0))[0] == 0
    monkeypatch.setattr(os, "replace", refuse)
    assert run_with("--target sm_80", a=(1, 0))[0] == 0
    status, _, errors = run_with("--target sm_80", a=(2, 0))
    assert status == 1 and os.strerror(code) in errors


def test_fails_when_the_cache_would_not_be_trusted(run_with):
    disk_cache.folder().mkdir()
    disk_cache.folder().chmod(0o777)
    status, _, errors = run_with("--target sm_80", a=(1, 0))
    assert status == 1 and "every user can write it" in errors


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_another_user_can_use_what_it_fills(run_with, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # whose parents are private
    tmp_path.chmod(0o755)
    monkeypatch.setenv("JAX_GQA_CACHE_DIR", "image/opt/cache")
    user, umask = os.geteuid(), os.umask(0o077)
    try:
        assert run_with("--target sm_80", a=(1, 0))[0] == 0
        (file,) = disk_cache.folder().rglob("*.bin")
        os.seteuid(user or 54321)  # only root can be another
        stored = disk_cache.load(file.stem)
    finally:
        os.seteuid(user)
        os.umask(umask)
    assert [*map(mode_of, (file, *file.parents))] == [0o644] + [0o755] * 5
    assert stored and b"\x7fELF" in stored


@pytest.mark.parametrize("holds_more", [False, True])
def test_root_opens_a_private_cache_that_holds_nothing_else(run_with, holds_more):
    disk_cache.store("from an earlier run", b"code")
    if holds_more:
        (disk_cache.folder() / "diary").touch()
    assert run_with("--target sm_80", a=(1, 0))[0] == 0
    mode = 0o755 if os.geteuid() == 0 and not holds_more else 0o700
    assert mode_of(disk_cache.folder()) == mode_of(disk_cache.folder() / "kernels") == mode


def test_compiles_in_parallel(run_with, monkeypatch):
    build, both = compiler.build, threading.Barrier(2, timeout=30)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(compiler, "build", lambda *x: (both.wait(), build(*x))[1])
    assert run_with("--target sm_80 sm_86", a=(1, 0))[0] == 0


def test_fails_and_goes_on_when_a_kernel_does_not_compile(run_with):
    status, printed, _ = run_with("--target sm_80", bad=(0, 0), good=(1, 0))
    assert status == 1
    assert re.search(r"(?s)bad +FAILED.*no floats.*good +\d.*1 of 2 kernels", printed)


def test_fails_when_shared_memory_does_not_fit(run_with):
    status, printed, _ = run_with("--target sm_80 sm_86", a=(1, 100 * 1024))
    assert status == 1
    assert re.search(r"(?s)sm_86.*FAILED: it needs 102400 bytes.*1 of 2 kernels", printed)


def test_fails_and_goes_on_when_a_compiler_is_missing(run_with, monkeypatch):
    amd_compilers.hide(monkeypatch)
    status, printed, errors = run_with("--target gfx942 sm_80", a=(1, 0))
    assert status == 1
    assert re.match(r"error: there is no compiler for gfx942.*set ROCM_PATH", errors)
    assert "1 of 1 kernels" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: --target"),
        (["--target", "hopper"], "an architecture such as sm_90a or gfx942; got 'hopper'"),
        (["--target", "sm_75"], "no kernels for sm_75, only for sm_80"),
    ],
)
def test_a_bad_target_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compile", *arguments])
    assert message in capsys.readouterr().err
