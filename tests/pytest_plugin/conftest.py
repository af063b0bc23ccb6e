import shutil
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


@pytest.fixture
def place(pytester):
    """Copy one of the files in `suites/` into the folder of the run."""
    return lambda suite, name: shutil.copy(SUITES / f"{suite}.py", pytester.path / name)


@pytest.fixture
def run(pytester, monkeypatch, place):
    """Run one of the files in `suites/` as test_it.py, with `variables` set."""

    def run(suite, *arguments, **variables):
        place(suite, "test_it.py")
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return pytester.runpytest_subprocess("-ra", *arguments, timeout=170)

    return run
