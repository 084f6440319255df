import os

import pytest


def require(present, what):
    """Skip where a program is absent, except in CI, which installs everything and must not pass by skipping."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present
