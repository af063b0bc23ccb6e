"""A conftest that runs a failed test again, and reports as pytest-rerunfailures does."""

from _pytest.runner import runtestprotocol


def pytest_runtest_protocol(item, nextitem):
    for is_last in (False, True):
        for report in runtestprotocol(item, log=False, nextitem=nextitem):
            if report.failed and not is_last:
                report.outcome = "rerun"
            item.ihook.pytest_runtest_logreport(report=report)
    return True


def pytest_report_teststatus(report):
    return ("rerun", "R", "RERUN") if report.outcome == "rerun" else None
