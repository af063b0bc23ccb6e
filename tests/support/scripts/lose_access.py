"""Lose access to safeload's files, and print what each call then raises: COPY LIBRARY [--used].

COPY is a folder with a copy of safeload, which this makes unreadable. With --used, safeload has
imported its engine by then.
"""

import asyncio
import ctypes
import os
import sys

copy, library = sys.argv[1:3]
sys.path.insert(0, copy)
safeload = __import__("safeload")
if "--used" in sys.argv:
    safeload.find("z")
loop = asyncio.new_event_loop()

os.chmod(copy, 0)
if os.geteuid() == 0:  # to whom no permission applies
    os.setuid(65534)

calls = [
    lambda: safeload.load(library),
    lambda: safeload.load(library, version=">=1"),
    lambda: safeload.probe(library),
    lambda: safeload.load_all([library, "z"]),
    lambda: safeload.load_first([library]),
    lambda: loop.run_until_complete(safeload.aload(library)),
    lambda: safeload.import_module("sqlite3"),
    lambda: safeload.Loader().import_module("sqlite3"),
    lambda: safeload.run_isolated(ctypes.CDLL, library),
    lambda: safeload.locate("headers", "cudart"),
    lambda: safeload.conflicts(),
    lambda: safeload.check_environment(),
    lambda: safeload.guard(),
]
for call in calls:
    try:
        call()
    except Exception as error:
        print(type(error).__name__)
