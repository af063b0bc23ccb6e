"""The system that the tests run on, and the real packages that are installed for them."""

import ctypes
import os
import sys
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and "WINEPREFIX" in os.environ
ROOT = Path(__file__).resolve().parents[2]
PACKAGES = (ROOT / ".work" / ("packages-windows" if WINE else "packages")).resolve()
LIB = "bin" if WINDOWS else "lib"


def need(condition, what):
    """Skip for want of something, except in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def package(name):
    """The folder of one of the sets of real packages that scripts/test installs."""
    need((PACKAGES / name).is_dir(), f"the packages {name!r}, which scripts/test installs")
    return PACKAGES / name


def has_landlock():
    asks_for_version = 444, None, ctypes.c_long(0), 1  # landlock_create_ruleset
    return not WINDOWS and ctypes.CDLL(None).syscall(*asks_for_version) > 0
