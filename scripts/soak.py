"""Thousands of probes on eight threads, a third of them faulty, with children killed at random.

    soak.py [PROBES]

Exits with 1 if a faulty library is accepted, or anything leaks. Linux only.
"""

import collections
import contextlib
import gc
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import safeload

THREADS, WARM_UP, MAX_GROWTH = 8, 200, 10e6
FAULTS = {
    "crashing": "*(volatile int *)0 = 1;",
    "exiting": "exit(0);",
    "hanging": "for (;;) pause();",
}
HOST = psutil.Process()


def build(folder, kind, statements):
    source = "#include <stdlib.h>\n#include <unistd.h>\n"
    source += f"__attribute__((constructor)) static void start(void) {{ {statements} }}"
    path = folder / f"lib{kind}.so"
    command = ["cc", "-xc", "-", "-shared", "-fPIC", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def kill_at_random(stop, kills):
    chance = random.Random(1)
    while not stop.wait(chance.uniform(0.05, 0.4)):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            chance.choice(HOST.children()).kill()
            kills.append(1)


def soak(files, count):
    """How often each kind of library got each verdict, and how many children were killed."""

    def probe(kind):
        try:
            return kind, safeload.probe(files[kind], timeout=0.5).attempts[0].status
        except safeload.ProbeUnavailableError:
            return kind, "no verdict"

    chance = random.Random(count)
    kinds = [chance.choice(list(FAULTS)) if n % 3 == 0 else "sound" for n in range(count)]
    stop, kills = threading.Event(), []
    killer = threading.Thread(target=kill_at_random, args=(stop, kills))
    killer.start()
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            verdicts = collections.Counter(pool.map(probe, kinds))
    finally:
        stop.set()
        killer.join()
    return verdicts, len(kills)


def counts():
    gc.collect()
    return {
        "descriptors": HOST.num_fds(),
        "threads": HOST.num_threads(),
        "children": len(HOST.children()),
    }


def main(count="2000"):
    with tempfile.TemporaryDirectory() as folder:
        files = {kind: build(Path(folder), kind, c) for kind, c in (FAULTS | {"sound": ""}).items()}
        before = counts()
        soak(files, WARM_UP)
        memory, started = HOST.memory_info().rss, time.monotonic()
        verdicts, kills = soak(files, int(count))
        time.sleep(0.1)  # a joined thread takes a moment more to leave the kernel's list
        after, growth = counts(), HOST.memory_info().rss - memory

    print(f"{count} probes in {time.monotonic() - started:.0f} s, {kills} children killed")
    for (kind, status), times in sorted(verdicts.items()):
        print(f"  {kind:<9} {status:<11} {times}")
    print(f"before {before}\nafter  {after}\nmemory grew by {growth / 1e6:.1f} MB")
    accepted = [kind for kind in FAULTS if verdicts[kind, "ok"]]
    return bool(accepted) or after != before or growth >= MAX_GROWTH


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
