"""The secret that stands in for the worker token, on a service that has no tokens.

Imports and workers store code that others will run. The secret is a file that only its owner can
read, so the machine's other users can do neither.
"""

from __future__ import annotations

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from warptune.errors import InputError
from warptune.internal.host import home


def secret_path() -> Path:
    return home() / "worker-secret"


def read_secret() -> str | None:
    """None if no service has made one, or if it is another user's."""
    try:
        return secret_path().read_text("ascii").strip() or None
    except (OSError, UnicodeError):
        return None


def ensure_secret() -> str:
    """The secret, which is made if there is none. Raises `OSError` if it cannot be."""
    path = secret_path()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Linking a finished file, of mode 600, lets services that start together agree on one.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
            print(secrets.token_hex(32), file=new, flush=True)
            path.hardlink_to(new.name)
    status = path.stat()
    is_private = status.st_uid == os.geteuid() and not stat.S_IMODE(status.st_mode) & 0o077
    if not is_private or (secret := read_secret()) is None:
        cause = "must be your own file of mode 600, with a secret in it; delete it for a new one"
        raise InputError(str(path), cause)
    return secret
