"""`safeload run`: becomes a program, in which every Python is guarded."""

from __future__ import annotations

import os
import shutil
import sys
from argparse import Namespace
from typing import NoReturn

from .._util.text import printable
from .._util.wording import shell_command
from ..guarding.launch import guarded_environment
from ..system import loader, process
from .terminal import Terminal

_CANNOT_RUN, _NOT_FOUND = 126, 127  # the statuses that a shell gives


def run(options: Namespace, terminal: Terminal) -> NoReturn:
    """Hand this process over to the command."""
    loader.require_supported()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise ValueError("run needs a command, as in: safeload run python app.py")
    environment = guarded_environment(options.strict, options.timeout)
    try:
        process.hand_over(command, environment)
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError)
        reason = error.strerror
        if is_absent:
            is_there = shutil.which(command[0])
            reason = "its interpreter is missing" if is_there else "there is no such command"
        print(printable(f"safeload: cannot run {command[0]}: {reason}"), file=sys.stderr)
        if command[0].endswith(".py") and os.path.isfile(command[0]):
            advice = shell_command("safeload", "run", "python", command[0])
            if command[1:]:  # which may hold a secret
                advice += ", followed by the same arguments"
            print(printable(f"  Fix: {advice}"), file=sys.stderr)
        sys.exit(_NOT_FOUND if is_absent else _CANNOT_RUN)
