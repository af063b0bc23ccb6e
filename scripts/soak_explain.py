"""Programs under `safeload explain`: threads that load while signals arrive, and mass crashes.

    soak_explain.py [ROUNDS]

In half of the rounds, `explain` is killed at a random moment. Exits with 1 if a signal, a load or a
stack is lost, or if the program comes to harm. Linux only.
"""

import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

THREADS, LOADS, SIGNALS, WORKERS = 8, 300, 3000, 40
SOURCE = f"""
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
static _Atomic int arrived, finished, failed_forks;
static void count(int number) {{ arrived++; }}
static void *load_once(void *name) {{ dlopen(name, RTLD_NOW), dlerror(); return 0; }}
static void *load(void *index) {{
    for (int n = 0; n < {LOADS}; n++) {{
        char name[99];
        pthread_t thread;
        int status = 0, pid = n % 50 ? -1 : fork();
        if (!pid) _exit(0);
        while (pid > 0 && waitpid(pid, &status, 0) < 0);
        failed_forks += status != 0;
        sprintf(name, "libnowhere%ld-%d.so", (long)index, n);
        if (n % 5) load_once(name);
        else pthread_create(&thread, 0, load_once, name), pthread_join(thread, 0);
    }}
    for (finished++;;) pause();
}}
int go(void) {{
    pthread_t threads[{THREADS}];
    signal(SIGRTMIN, count);  // which is queued, so each one must arrive
    for (long i = 0; i < {THREADS}; i++) pthread_create(&threads[i], 0, load, (void *)i);
    for (int i = 0; i < {SIGNALS}; i++) pthread_kill(threads[i % {THREADS}], SIGRTMIN), usleep(200);
    for (int i = 0; i < 6000 && (finished < {THREADS} || arrived < {SIGNALS}); i++) usleep(10000);
    return failed_forks ? -1 : arrived;
}}
void crash(void) {{ *(volatile int *)0 = 1; }}
"""
BUSY = "import ctypes; print(flush=True); print(ctypes.CDLL('./libsoak.so').go())"
CRASHING = f"""
import ctypes, os
library, (start, starter) = ctypes.CDLL("./libsoak.so"), os.pipe()
for _ in range({WORKERS}):
    if not os.fork():
        os.close(starter), os.read(start, 1), library.crash()
os.close(starter)
print(flush=True)
print(sum(os.waitstatus_to_exitcode(os.wait()[1]) == -11 for _ in range({WORKERS})))
"""


def run(folder, code, kill_after):
    """Return the number that a program prints, and the report unless `explain` was killed."""
    words = sys.executable, "-m", "safeload", "explain", "--report", "report.json", sys.executable
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*words, "-c", code], cwd=folder, text=True, **pipes) as explain:
        explain.stdout.readline()
        if kill_after is not None:
            time.sleep(kill_after)
            explain.kill()
        number = int(explain.stdout.read() or -1)
    return number, json.loads((folder / "report.json").read_text()) if kill_after is None else None


def main(rounds="100"):
    chance, counts, started = random.Random(1), collections.Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = "cc", "-xc", "-", "-shared", "-fPIC", "-o", folder / "libsoak.so"
        subprocess.run(command, input=SOURCE, text=True, check=True)
        for number in range(int(rounds)):
            kill_after = chance.uniform(0, 0.8) if number % 2 else None
            is_crashing = number % 10 >= 8
            result, report = run(folder, CRASHING if is_crashing else BUSY, kill_after)
            kind, expected = ("own deaths", WORKERS) if is_crashing else ("signals", SIGNALS)
            counts[kind, "seen"] += result
            counts[kind, "expected"] += expected
            if report and is_crashing:
                stacks = [crash["native"][:1] for crash in report["crashes"]]
                counts["stacks", "seen"] += sum("'crash'" in str(each) for each in stacks)
                counts["stacks", "expected"] += WORKERS
            elif report:
                counts["loads", "seen"] += sum(
                    "nowhere" in each["name"] for each in report["loads"]
                )
                counts["loads", "expected"] += THREADS * LOADS

    print(f"{rounds} programs in {time.monotonic() - started:.0f} s")
    kinds = sorted({kind for kind, _ in counts})
    for kind in kinds:
        print(f"  {kind:<12} {counts[kind, 'seen']} of {counts[kind, 'expected']}")
    return any(counts[kind, "seen"] != counts[kind, "expected"] for kind in kinds)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
