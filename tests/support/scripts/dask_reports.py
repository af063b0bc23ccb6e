"""Checks some packages on each worker of a cluster, and prints the kinds of their problems."""

import sys

from distributed import Client

import safeload

if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        reports = client.run(safeload.check_environment, sys.argv[1:])
    print([[problem.kind for problem in report.problems] for report in reports.values()])
