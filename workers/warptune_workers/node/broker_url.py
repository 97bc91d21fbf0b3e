"""Checks a broker's URL, and turns its `ssl_` options into TLS settings that verify by default."""

from __future__ import annotations

import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from warptune.errors import InputError

_SCHEMES = ("redis", "rediss", "amqp", "amqps")
_PLAIN_OPTIONS = ("heartbeat", "connect_timeout", "login_method", "virtual_host")
_VERIFY_MODES = {
    "required": ssl.CERT_REQUIRED,
    "optional": ssl.CERT_OPTIONAL,
    "none": ssl.CERT_NONE,
}


def parse_broker_url(url: str) -> tuple[str, dict[str, Any]]:
    """The URL without its TLS options, and Celery's `broker_use_ssl`. No error quotes a value."""
    parts = _split(url.strip())
    options = dict(parse_qsl(parts.query))
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    plain = {name: value for name, value in options.items() if name not in tls}
    for name in plain.keys() - _PLAIN_OPTIONS:
        raise InputError(
            "broker", f"has no option {name!r}; a password goes before the host, as :PASSWORD@HOST"
        )
    address = f"{parts.scheme}://{parts.netloc}{parts.path}?{urlencode(plain)}".removesuffix("?")
    uses_tls = tls or parts.scheme in ("rediss", "amqps")
    return address, _tls_settings(parts, tls) if uses_tls else {}


def _split(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in _SCHEMES and url.partition("://")[2] and parts.port != 0:
            return parts
    raise InputError("broker", f"must be a URL that starts with one of {', '.join(_SCHEMES)}")


def _tls_settings(parts: SplitResult, options: dict[str, str]) -> dict[str, Any]:
    others = dict(options)
    mode = _VERIFY_MODES.get(others.pop("ssl_cert_reqs", "required").lower().removeprefix("cert_"))
    if mode is None:
        raise InputError("broker", f"ssl_cert_reqs must be one of {', '.join(_VERIFY_MODES)}")
    check_hostname = others.pop("ssl_check_hostname", "true").lower() != "false"
    check_hostname = check_hostname and mode != ssl.CERT_NONE
    if parts.scheme.startswith("redis"):
        return {**others, "ssl_cert_reqs": mode, "ssl_check_hostname": check_hostname}
    # The AMQP client has the same options without the prefix, and checks a name if given one.
    settings: dict[str, Any] = {name.removeprefix("ssl_"): value for name, value in others.items()}
    if check_hostname:
        settings["server_hostname"] = parts.hostname
    return {**settings, "cert_reqs": mode}
