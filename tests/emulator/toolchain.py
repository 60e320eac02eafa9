"""Builds the emulator and the kernels with g++, in the background, into a cache on disk."""

import fcntl
import functools
import hashlib
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from emulator import ptx
from jax_gqa._core import native
from jax_gqa._jit import compiler, disk_cache

NATIVE = Path(__file__).parent / "native"
_COMMON = ["g++", "-shared", "-fPIC", "-pipe", "-march=native"]
_HOST = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-pthread"]
_KERNEL = [
    *("-std=c++17", "-O1", "-fno-plt", "-fno-exceptions", "-fno-extern-tls-init"),
    *("-fvisibility=hidden", "-Wno-attributes", "-Wno-psabi", "-Werror=frame-larger-than=100000"),
    # Lanes show by their return addresses that they wait at the same place, so there must be one.
    *("-fno-thread-jumps", "-fno-tree-ch"),
    "-ftrivial-auto-var-init=pattern",
]

_TRACEABLE = ["-fno-omit-frame-pointer", "-fno-optimize-sibling-calls"]
_CUDA_KERNEL = [
    *("-std=c++17", "-O1", "-g1", "-w", "-fno-plt", "-fno-exceptions", "-fno-strict-aliasing"),
    *("-fvisibility=hidden", "-ftrivial-auto-var-init=pattern", "-fwrapv", *_TRACEABLE),
]

_workers = ThreadPoolExecutor(os.cpu_count())


@functools.cache
def _compiler_and_processor():
    command = [*_COMMON, "-dM", "-E", "-xc++", os.devnull]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@functools.cache
def _digest(folder):
    paths = sorted(
        path for path in folder.rglob("*") if path.suffix in (".h", ".cc", ".cuh", ".cu")
    )
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def _compile(log, arguments, source):
    with log:
        unfinished = f"{log.name}.part"
        command = [*_COMMON, *arguments, "-o", unfinished]
        if subprocess.run(command, input=source, stderr=log, text=True).returncode == 0:
            os.replace(unfinished, f"{log.name}.so")


@functools.cache
def _start(*arguments, source="", folder=NATIVE):
    """The path of a build's log, which is locked until the library <path>.so is there."""
    ingredients = [_compiler_and_processor(), _digest(NATIVE), _digest(folder), source, *arguments]
    # The folder counts by what it holds, so that a copy of it needs no new builds.
    text = "\0".join(map(str, ingredients)).replace(f"-I{folder}", "").replace(str(NATIVE), "")
    key = hashlib.sha256(text.encode()).hexdigest()
    path = disk_cache.folder() / "emulator" / key
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    log = path.open("a")
    fcntl.flock(log, fcntl.LOCK_EX)
    if path.with_suffix(".so").exists():
        log.close()
    else:
        log.truncate(0)
        _workers.submit(_compile, log, arguments, source)
    return path


def finish(path):
    """The library of a build that has been started."""
    with path.open() as log:
        fcntl.flock(log, fcntl.LOCK_SH)
        assert path.with_suffix(".so").exists(), log.read()
    return path.with_suffix(".so")


def start_emulator():
    sources = (NATIVE / name for name in ("block.cc", "launch.cc", "wave.cc"))
    return _start(*_HOST, "-O2", "-fno-semantic-interposition", *sources)


def start_nvidia_emulator():
    """As one file, whose standard headers are then read once."""
    source = "".join(f'#include "nvidia/{x.name}"\n' for x in sorted(NATIVE.glob("nvidia/*.cc")))
    options = ("-O2", "-fno-semantic-interposition", "-Wno-missing-field-initializers", *_TRACEABLE)
    return _start(
        *_HOST, *options, "-fno-strict-aliasing", f"-I{NATIVE}", "-xc++", "-", source=source
    )


def start_hip_runtime(*options):
    """The handlers take the newest version that the process has loaded."""
    name = "-Wl,-soname,libamdhip64.so.7,-Bsymbolic"
    return _start(*_HOST, "-D__HIP_PLATFORM_AMD__", name, *options, NATIVE / "hip_runtime.cc")


def start_bridge():
    return _start(*_HOST, "-isystem", jax.ffi.include_dir(), NATIVE / "bridge.cc")


def _exports(text):
    """C++ that exports an `emulator::Kernel` for each kernel that `text` defines."""
    namespace = re.search(r"^namespace ([\w:]+) \{", text, re.MULTILINE)[1]
    kernels = re.findall(r"JAX_GQA_KERNEL\(([^,]+),.*\)\s+(\w+)\(", text)
    definitions = (f"EMULATOR_EXPORT({name}, {threads})" for threads, name in kernels)
    return "\n".join([f"namespace {namespace} {{", *definitions, "}"])


def capability(target):
    return int(re.search(r"\d+", target)[0])


@functools.cache
def _translated(source, target, folder):
    command = ["g++", "-E", "-std=c++17", f"-D__CUDA_ARCH__={10 * capability(target)}"]
    command += ["-I.", "-include", NATIVE / "nvidia/intrinsics.h", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return ptx.translated(done.stdout)


def build(name, constants, target, generated="", folder=None):
    """Stands in for `compiler.build`. The stand-in runtime waits for the result as it loads it."""
    folder = folder or native.kernel_source_folder()
    source = compiler.specialised(name, constants, generated)
    options = shlex.split(os.environ.get("JAX_GQA_EMULATOR_FLAGS", ""))
    if target.startswith("sm_"):
        source = _translated(source, target, folder)
        path = _start(*_CUDA_KERNEL, *options, "-xc++-cpp-output", "-", source=source)
    else:
        exports = _exports((folder / name).read_text())
        source = "\n".join([f"#define __{target}__ 1", '#include "builtins.h"', source, exports])
        options += [f"-I{NATIVE}", f"-I{folder}", "-xc++", "-"]
        path = _start(*_KERNEL, *options, source=source, folder=folder)
    return compiler.Binary(path.name, target, f"{target} {path}".encode(), "")
