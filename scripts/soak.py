"""Thousands of probes on eight threads, with children killed at random. A third are faulty, and a
sixth have a hazard. Meanwhile the main thread loads libraries with hazards, and is interrupted.

    soak.py [PROBES]

Exits with 1 if a faulty library is accepted, a hazard is missed, or anything leaks. Linux only.
"""

import collections
import contextlib
import gc
import itertools
import logging
import random
import signal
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
HAZARDS = {
    "fails-at-exit": "atexit(abort);",
    "floating-point": "fesetround(FE_UPWARD);",
    "signals": "alarm(99);",
    "descriptors": "close(1);",
}
HOST = psutil.Process()
SERIAL = itertools.count()  # writing over a file that is loaded would crash this process


def build(folder, kind, statements):
    source = "#include <fenv.h>\n#include <stdlib.h>\n#include <unistd.h>\n"
    source += f"__attribute__((constructor)) static void start(void) {{ {statements} }}"
    path = folder / f"lib{kind}.so"
    command = ["cc", "-xc", "-", "-shared", "-fPIC", "-lm", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def kill_at_random(stop, kills):
    chance = random.Random(1)
    while not stop.wait(chance.uniform(0.05, 0.4)):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            chance.choice(HOST.children()).kill()
            kills.append(1)


def interrupt_calls(files, is_done, outcomes):
    """Load and probe on this thread, with a KeyboardInterrupt at a random moment of most calls."""
    chance = random.Random(2)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    while not is_done():
        call, path = safeload.probe, files[chance.choice(list(HAZARDS))]
        if chance.random() < 0.1:  # a new file, since a loaded one would be reused
            call, path = safeload.load, files["floating-point"].with_name(f"{next(SERIAL)}.so")
            path.write_bytes(files["floating-point"].read_bytes())
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.001, 0.6))
                call(path)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            outcomes[f"main thread's {call.__name__}", "finished"] += 1
        except KeyboardInterrupt:
            outcomes[f"main thread's {call.__name__}", "interrupted"] += 1
        except safeload.SafeloadError:
            outcomes[f"main thread's {call.__name__}", "failed"] += 1


def soak(files, count):
    """How often each kind of library got each verdict, and how many children were killed."""

    def probe(kind):
        try:
            (attempt,) = safeload.probe(files[kind], timeout=0.5).attempts
        except safeload.ProbeUnavailableError:
            return kind, "no verdict"
        return kind, " ".join([attempt.status, *attempt.hazards])

    chance = random.Random(count)
    turns = [list(FAULTS), ["sound"], ["sound"], list(FAULTS), ["sound"], list(HAZARDS)]
    kinds = [chance.choice(turns[n % len(turns)]) for n in range(count)]
    stop, kills, verdicts = threading.Event(), [], collections.Counter()
    killer = threading.Thread(target=kill_at_random, args=(stop, kills))
    killer.start()
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            futures = [pool.submit(probe, kind) for kind in kinds]
            interrupt_calls(files, futures[-1].done, verdicts)
            verdicts.update(future.result() for future in futures)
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
        sources = FAULTS | HAZARDS | {"sound": ""}
        files = {kind: build(Path(folder), kind, source) for kind, source in sources.items()}
        logging.disable()  # each load would warn of its hazard
        before = counts()
        soak(files, WARM_UP)
        memory, started = HOST.memory_info().rss, time.monotonic()
        verdicts, kills = soak(files, int(count))
        time.sleep(0.1)  # a joined thread takes a moment more to leave the kernel's list
        after, growth = counts(), HOST.memory_info().rss - memory

    print(f"{count} probes in {time.monotonic() - started:.0f} s, {kills} children killed")
    for (kind, status), times in sorted(verdicts.items()):
        print(f"  {kind:<20} {status:<20} {times}")
    print(f"before {before}\nafter  {after}\nmemory grew by {growth / 1e6:.1f} MB")
    passes = {(kind, status) for kind, status in verdicts if status.startswith("ok")}
    wrong = passes - {("sound", "ok"), *[(hazard, f"ok {hazard}") for hazard in HAZARDS]}
    is_rounding_kept = float("1") + float("5e-324") == 1
    return bool(wrong) or not is_rounding_kept or after != before or growth >= MAX_GROWTH


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
