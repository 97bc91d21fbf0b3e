"""Why a schedule gave no bundle."""

from warptune.errors import WarptuneError


class VerifyError(WarptuneError):
    """A function breaks a rule on memory or synchronisation."""


class CompileError(WarptuneError):
    """The C compiler or NVRTC refused the source, or is missing."""
