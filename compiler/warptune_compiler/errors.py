"""Why a schedule gave no bundle."""

from warptune.errors import WarptuneError


class VerifyError(WarptuneError):
    """A function breaks a rule on memory or synchronisation."""
