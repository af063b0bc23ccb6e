"""Load "widget" on two Dask workers, and PATH on one. Print each worker's kinds of conflict."""

import sys

from distributed import Client, LocalCluster

import safeload

if __name__ == "__main__":
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        client.run(lambda: safeload.load("widget").path)
        first_worker = list(client.nthreads())[:1]
        client.run(lambda path: safeload.load(path).path, sys.argv[1], workers=first_worker)
        reports = client.run(safeload.conflicts).values()
        print(sorted([conflict.kind for conflict in report] for report in reports))
