"""A conftest whose hooks rename tests, and count on a failed test's fixtures."""

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        item.name += "!"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.funcargs["tmp_path"]
    return report
