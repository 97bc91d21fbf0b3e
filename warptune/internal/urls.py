"""What a URL's host is, and how messages and logs may show a URL."""

from __future__ import annotations

import ipaddress
import re
from urllib.parse import urlsplit


def without_secrets(url: str) -> str:
    """The URL with its password masked and its query left out. It need not be well formed."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        scheme, rest = "", url
    credentials, at, address = rest.rpartition("@")
    if "?" in credentials:  # the @ is in the query, or the ? in the password: show neither side
        return f"{scheme}{separator}***"
    user, colon, _ = credentials.partition(":")
    masked = f"{user}:***" if colon else user
    return f"{scheme}{separator}{masked}{at}{re.split('[?#]', address)[0]}"


def is_loopback(address: str) -> bool:
    """Whether an address with no scheme, such as `localhost:8000`, can only be this machine."""
    try:
        name = urlsplit(f"//{address}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
