"""Thousands of calls through an IsolatedExecutor, with workers killed at random. Some calls crash.

    soak_executor.py [CALLS]

Exits with 1 if a call is lost, runs twice or has a wrong result, or if anything leaks. Linux only.
"""

import collections
import faulthandler
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from soak import HOST, MAX_GROWTH, counts, kill_at_random

import safeload

WORKERS, BATCH, WARM_UP, CRASH_EVERY = 4, 100, 500, 97


def work(log, number):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, b"%d\n" % number)
    os.close(descriptor)
    if number % CRASH_EVERY == 0:
        faulthandler._sigsegv()
    time.sleep(number % 5 / 1000)
    return number


def outcome_of(number, future):
    error = future.exception()
    if error is None:
        return "returned" if future.result() == number else "WRONG"
    if not isinstance(error, safeload.ChildDiedError):
        return f"WRONG {error!r}"
    return "killed" if error.signal == 9 else "WRONG" if number % CRASH_EVERY else "crashed"


def soak(count):
    stop, kills, outcomes = threading.Event(), [], collections.Counter()
    killer = threading.Thread(target=kill_at_random, args=(stop, kills))
    with tempfile.TemporaryDirectory() as folder, safeload.IsolatedExecutor(WORKERS) as pool:
        log = Path(folder, "log")
        killer.start()
        for first in range(0, count, BATCH):
            futures = {n: pool.submit(work, log, n) for n in range(first, first + BATCH)}
            outcomes.update(outcome_of(*each) for each in futures.items())
        stop.set()
        killer.join()
        runs = log.read_text().split()
    outcomes["WRONG, run twice"] = len(runs) - len(set(runs))
    outcomes["WRONG, more killed than kills"] = max(outcomes["killed"] - len(kills), 0)
    return +outcomes, len(kills)


def main(count="20000"):
    soak(WARM_UP)
    before, memory = counts(), HOST.memory_info().rss
    outcomes, kills = soak(int(count))
    after, growth = counts(), HOST.memory_info().rss - memory
    print(f"{kills} kills: {dict(outcomes)}\nbefore {before}\nafter  {after}")
    print(f"memory grew by {growth / 1e6:.1f} MB")
    return any("WRONG" in each for each in outcomes) or before != after or growth > MAX_GROWTH


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
