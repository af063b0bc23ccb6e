"""Probe in a process that may start no other, and print the error."""

import os
import resource

import safeload

safeload.find("z")  # which imports the engine, while this user can still read Python's files
if os.geteuid() == 0:  # to whom no limit applies
    os.setuid(65534)
resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
try:
    safeload.probe("libBrokenLocale.so.1")
except safeload.ProbeUnavailableError as error:
    print(error)
