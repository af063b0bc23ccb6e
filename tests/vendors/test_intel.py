"""Intel's libraries."""

import pytest

from support import WINDOWS, build, conflicts_of, kinds

pytestmark = pytest.mark.safeload


def test_two_openmp_runtimes_are_a_warning(tmp_path):
    names = ("libiomp5md.dll", "libomp.dll") if WINDOWS else ("libiomp5.so", "libomp-a34b3233.so.5")
    assert kinds(conflicts_of(*[build(tmp_path / name) for name in names])) == [
        ("openmp", "warning")
    ]
