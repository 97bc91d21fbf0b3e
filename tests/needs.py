import os

import pytest


def require(found, what):
    """Skip without a program that is no Python dependency; but never in CI, which has them."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found
