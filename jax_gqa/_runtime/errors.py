"""The package's own warning and error."""


class FallbackWarning(UserWarning):
    """No native kernel serves a call, so it runs as plain JAX, which is slower."""


class KernelError(RuntimeError):
    """A native kernel could not be provided. The message names the cause."""


class NoKernelError(KernelError):
    """No kernel serves this call on this machine, but plain JAX can."""
