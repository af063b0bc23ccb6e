"""A shared process that a thread ends, while the host runs another test."""

import os
import threading
import time
from pathlib import Path

import psutil
import pytest

shared = pytest.mark.safeload(per="module")


def exit_when_told():
    while not Path("now").exists():
        time.sleep(0.01)
    os._exit(3)


@shared
def test_starts_a_thread():
    Path("pid").write_text(str(os.getpid()))
    threading.Thread(target=exit_when_told).start()


def test_in_the_host():
    child = psutil.Process(int(Path("pid").read_text()))
    Path("now").touch()
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    time.sleep(0.2)  # until its last thread has gone too


@shared
def test_innocent():
    pass
