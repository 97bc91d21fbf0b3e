import os

import pytest


def require(found, what):
    """Skip without something that is not a Python dependency; but never in CI, which installs it."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found
