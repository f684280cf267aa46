"""What happens when a GPU is there but unfit. One that the user named is an error, and one that we picked gives way."""

from .errors import DarknetError, warn


class UnfitDeviceError(DarknetError):
    """The device does not compute, or not rightly."""


def give_way(error: UnfitDeviceError, is_named: bool = False, precision: str = "fp32") -> None:
    """Raise the error, or warn that the CPU takes over. That computes in fp32, as it would only emulate the others."""
    if is_named:
        raise error
    warn(f"the CPU is used{'' if precision == 'fp32' else ', in fp32'}, since {error}")
