"""Who may do what. It is decided before a request's body is read."""

from __future__ import annotations

import hashlib
import hmac
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from warptune.errors import InputError
from warptune.internal.http import stores_code
from warptune.internal.secret import ensure_secret
from warptune.internal.urls import is_loopback
from warptune_service.api.problems import problem

_ROLES = ("read", "submit", "worker")
_QUESTIONS = ("/v1/records/lookup", "/v1/records/match")  # posted, and change nothing
_OPEN = ("/", "/healthz", "/openapi.json")
_NEEDS_SECRET = (
    "this stores code, so it needs the secret in the file worker-secret of the service's "
    "WARPTUNE_HOME: run the command with that home, or set WARPTUNE_TOKEN to the secret"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokens:
    """Unless they are `required`, anyone may read and submit, and only storing code needs one."""

    digests: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # by role
    required: bool = False

    @staticmethod
    def from_environment() -> Tokens:
        """The tokens that are set. If none is, the home folder's secret is the worker token."""
        digests = {}
        for role in _ROLES:
            name = f"WARPTUNE_{role.upper()}_TOKEN"
            if token := os.environ.get(name, "").strip():
                if not (token.isascii() and token.isprintable()):
                    raise InputError(name, "must be printable ASCII")
                digests[role] = _digest(token)
        if digests:
            return Tokens(digests, required=True)
        try:
            return Tokens({"worker": _digest(ensure_secret())})
        except OSError as error:
            log.warning("imports and workers are refused, as no secret can be kept: %s", error)
            return Tokens()

    def roles(self, headers: Headers) -> set[str]:
        roles = self._roles_of_token(headers)
        return roles if self.required else roles | {"read", "submit"}

    def _roles_of_token(self, headers: Headers) -> set[str]:
        """Digests have one length, so the time taken gives no token away."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return set()
        given = _digest(token.strip())
        roles = {
            role for role, digest in self.digests.items() if hmac.compare_digest(given, digest)
        }
        return roles | {"read"} if "submit" in roles else roles


def role_for(method: str, path: str) -> str | None:
    if path in _OPEN or path.startswith("/assets/"):
        return None
    if stores_code(path):
        return "worker"
    return "read" if method in ("GET", "HEAD") or path in _QUESTIONS else "submit"


class Access:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app, self._tokens = app, tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http":
            headers, role = Headers(scope=scope), role_for(scope["method"], scope["path"])
            refusal = None if self._tokens.required else _check_origin(headers)
            refusal = refusal or self._check_token(headers, role)
        await (refusal or self._app)(scope, receive, send)

    def _check_token(self, headers: Headers, role: str | None) -> Response | None:
        roles = self._tokens.roles(headers)
        if role is None or role in roles:
            return None
        if not self._tokens.required:
            return problem(401, _NEEDS_SECRET, "Authorization", {"WWW-Authenticate": "Bearer"})
        if roles:
            return problem(403, f"this needs the {role} token", "Authorization")
        cause = f"this needs the {role} token, as `Bearer TOKEN`; the one given is missing or wrong"
        return problem(401, cause, "Authorization", {"WWW-Authenticate": "Bearer"})


def _check_origin(headers: Headers) -> Response | None:
    """With no tokens, a web page must not reach the service, whether by a form or by DNS."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if not is_loopback(host):
        return problem(403, "without tokens, the service answers only to a loopback name", "Host")
    if origin is not None and origin != f"http://{host}":
        return problem(403, "without tokens, the service answers only to its own pages", "Origin")
    return None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode("latin-1")).digest()
