"""Where the campaign and the soak run. Importing this does not load JAX."""

import contextlib
import os
import sys

EMULATED = ("sm_90a", "gfx90a", "gfx942", "gfx950")


def add_options(parser, *numbers):
    """`--on`, and for each (name, default, meaning) an option that takes an integer."""
    parser.add_argument(
        "--on",
        choices=("cpu", "gpu", *EMULATED),
        default="cpu",
        help="the CPU kernels (the default), an NVIDIA GPU, or an emulated GPU",
    )
    for name, default, meaning in numbers:
        parser.add_argument(name, type=int, default=default, help=f"{meaning}; default {default}")


def set_environment(machine):
    """Call it before JAX and NumPy load. Several processes share one GPU and the cores."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if machine != "gpu" and "jax" not in sys.modules:
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


@contextlib.contextmanager
def running_on(machine):
    """Gives the device, which is this thread's default. Raises if there is none."""
    import jax

    device = jax.devices("cuda" if machine == "gpu" else "cpu")[0]
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(device))
        if machine in EMULATED:
            from emulator.machine import emulated

            stack.enter_context(emulated(machine))
        yield device
