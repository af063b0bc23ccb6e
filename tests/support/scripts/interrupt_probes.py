"""Raises KeyboardInterrupt at seeded lines of a probe, and checks for children and descriptors."""

import contextlib
import gc
import itertools
import os
import random
import sys
import threading

import psutil

import safeload

path, call = sys.argv[1:]
probe = safeload.probe if call == "probe" else safeload.Loader().probe
host = psutil.Process()
PACKAGE = safeload.__path__[0]
FILES_AT_RISK = ("parent", "process", "mirror", "c_calls", "link_map", "pool")


def held():
    gc.collect()
    for thread in threading.enumerate()[1:]:
        thread.join()
    return host.children(), host.num_fds() if os.name == "posix" else None


def probe_until(last_step):
    """Return how many steps were taken. A step is a line, a call or a return in a file at risk."""
    steps = itertools.count()

    def trace(frame, event, argument):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE) or not any(name in file for name in FILES_AT_RISK):
            return None
        place = frame.f_code, frame.f_lineno, event
        if place not in seen:  # a loop's later rounds are nothing new
            seen.add(place)
            if next(steps) == last_step:
                raise KeyboardInterrupt
        return trace

    seen = set()
    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            assert probe(path).ok
        finally:
            sys.settrace(None)
    return next(steps)


probe(path)
count, before = probe_until(None), held()
for step in random.Random(call).sample(range(count), 80 if os.name == "posix" else 15):
    probe_until(step)
    assert held() == before, (step, before, held())
print("nothing leaked")
