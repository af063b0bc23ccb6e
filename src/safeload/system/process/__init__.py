"""A child process that has a channel of its own, and never outlives the host.

No method of `Process` blocks for longer than it is told to:

- `start(command, environment)` spawns the child and sets `pid`, or raises OSError. It adds the
  arguments for `native.become_child`.
  The caller must call `close`, even if this fails or is interrupted.
- `is_reachable()` says that the pipes are open. A fork closes them, and so may a daemon's code.
- `send(data)` queues bytes for the child.
- `receive(seconds)` returns what has arrived on the channel, on stdout and on stderr.
- `ending()` is None while the child runs. Then it is (signal, exit code), each None if unknown.
- `close()` kills the child and its descendants, and frees everything. If it is interrupted,
  calling it again completes the work.

Functions:

- `is_crash(ending)`, `is_illegal_instruction(ending)` and `describe(ending)` interpret an ending.
- `was_killed(ending)` says that another process may have caused the ending.
- `was_stopped(ending)` says that `confinement.watch_thread` may have caused the ending.
- `memory_kills()` counts the processes that the system has killed for lack of memory.
- `direct_interpreter(environment)` is `sys.executable`, bypassing any launcher.
- `hand_over(command, environment)` runs a program in place of this process, or raises OSError.

`linux_fork` makes a `Process` that is a fork of the host. Windows has nothing like it.
"""

import sys

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

Process = _system.Process
is_crash = _system.is_crash
is_illegal_instruction = _system.is_illegal_instruction
describe = _system.describe
was_killed = _system.was_killed
was_stopped = _system.was_stopped
memory_kills = _system.memory_kills
direct_interpreter = _system.direct_interpreter
hand_over = _system.hand_over
