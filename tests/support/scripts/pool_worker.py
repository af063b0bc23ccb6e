"""Load "widget", and isolate a function, in a daemonic worker: START_METHOD."""

import multiprocessing
import sys

import safeload


def work():
    return safeload.load("widget").path, safeload.run_isolated(lambda: 1)


if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(*pool.apply(work))
