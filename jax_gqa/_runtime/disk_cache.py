"""Files that can always be made again. A missing, damaged or unwritable one only costs time.

A file is the SHA-256 of its key and content, then the content. Writers rename a finished file
into place, so processes share the folder without locks.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path

_logger = logging.getLogger("jax_gqa")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("JAX_GQA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jax_gqa")


def _path(key: str) -> Path:
    return folder() / "kernels" / f"{key}.bin"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


def store(key: str, content: bytes) -> None:
    path, unfinished = _path(key), None
    try:
        # Whoever can write here chooses the code that runs on the GPU.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(dir=path.parent, suffix=".part")
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(key, content) + content)
        os.chmod(unfinished, 0o644)
        os.replace(unfinished, path)
    except OSError as error:
        if unfinished is not None:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)
        _logger.warning(
            "jax_gqa could not save a compiled kernel (%s), so each process will compile it "
            "again. Set JAX_GQA_CACHE_DIR to a writable folder",
            error,
        )
