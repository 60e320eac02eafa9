"""Runs `jax_gqa.matmul` through either vendor's handler, on the stand-in for its library."""

import contextlib

from emulator import lt, machine
from jax_gqa._jit import devices


@contextlib.contextmanager
def emulated_library(target):
    """Makes the CPU devices GPUs of that architecture, and gives the library's `lt.Controls`.

    No descriptor may outlive the block.
    """
    platform = devices.platform_of(target)
    with machine.emulated(target):
        controls = lt.stand_in(platform)
        controls.reset()
        try:
            yield controls
        finally:
            controls.reset()
    assert controls.descriptors == 0
