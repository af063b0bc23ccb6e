"""`@pytest.mark.safeload(*targets)`: run a test in a fresh process, with those loaded first.

This is all that a run without the marker pays for. It stands outside the package because pytest
rewrites the assertions in every module of a plugin that gets imported.
"""

from __future__ import annotations

from typing import Any

import pytest

# Every pytest imports this file, so only the code for a marked test may need a recent one.
_OLDEST_PYTEST = 8
_IS_RECENT = int(pytest.__version__.partition(".")[0]) >= _OLDEST_PYTEST
_timeouts: dict[pytest.Item, float] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--safeload-strict`."""
    parser.getgroup("safeload").addoption(
        "--safeload-strict",
        action="store_true",
        help="fail a test whose safeload target is absent, instead of skipping it",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker."""
    config.addinivalue_line(
        "markers",
        "safeload(*targets, per='test', env=None, **keywords_of_load): "
        "run the test in a fresh process, in which safeload has loaded the targets",
    )


def _needs_child(item: pytest.Item) -> bool:
    is_child = item.config.pluginmanager.has_plugin("safeload-child")
    return _IS_RECENT and not is_child and item.get_closest_marker("safeload") is not None


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fail a marked test that this pytest would run in the host."""
    if not _IS_RECENT and item.get_closest_marker("safeload"):
        needs = f"the safeload marker needs pytest {_OLDEST_PYTEST} or later"
        pytest.fail(f"{needs}, and this is pytest {pytest.__version__}", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Run a marked test in a child."""
    if not _needs_child(item):
        return None
    from safeload.pytest_plugin.host import run_in_child

    run_in_child(item, nextitem, _timeouts.pop(item, None))
    return True


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> bool | None:
    """Leave the timing to the child. A timer here would count start-up, or end the whole run."""
    if not _needs_child(item):
        return None
    _timeouts[item] = settings.timeout
    return True
