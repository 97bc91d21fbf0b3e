"""URLs as messages and logs may show them."""

from __future__ import annotations

import re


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
