"""The errors that warptune raises on purpose."""

from __future__ import annotations

__all__ = ["BundleError", "DeviceError", "InputError", "ServiceError", "WarptuneError"]


class WarptuneError(Exception):
    """The base of them all."""


class InputError(WarptuneError, ValueError):
    """Bad input: `field` says where, and `cause` says what is wrong with it."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field = field
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class BundleError(WarptuneError):
    """A bundle is damaged, from a newer format, or not for this machine."""


class CompileError(WarptuneError):
    """The C compiler or NVRTC refused the source, or is missing."""


class DeviceError(WarptuneError):
    """The CUDA driver is missing, or has reported an error."""


class ServiceError(WarptuneError):
    """The service refused a request, with this HTTP `status`; or, with None, gave no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
