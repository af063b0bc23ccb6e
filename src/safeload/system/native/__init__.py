"""Calls into the system loader.

Every probe waits for its child to import this package, so it does without even `functools`.

In both processes:

- `open_library(path, is_global, deepbind=False, lazy=False)` returns a handle, or raises
  LoaderError. The host never closes a library, since its code may be running.
- `KeepFloatMode` undoes a library's change to the calling thread's floating-point mode.
- `as_cdll(path, handle)` wraps a handle for ctypes, without opening the path again.
- `pin(name, is_global)` makes a loaded library stay for good, and returns its handle. It returns
  None if the library is gone, and never loads one.
- `has_global_symbol(name)` says whether a library opened now could bind that symbol.
- `thread_stack_size()` is the calling thread's stack, or None if a child's is no larger.
- `main_stack_size()` is the argument of `threading.stack_size` that matches a main thread.
- `read_limits()` gives the umask and the resource limits, for a child's `set_limits(limits)`.
- `change_counts()` is a few numbers that change when libraries come, go or change their scope.

For the loads that other code makes:

- `flags_for(caller, name, flags)` gives the loader's flags for "import", "ctypes" or "cffi".
- `has_global_flag(flags)` says whether they make a library global.
- `runs_no_code(name, flags)` says that the load would only give back a loaded library.
- `open_as(name, flags)` makes the same load. It returns a handle, or raises LoaderError.

In a child:

- `become_child(arguments)` ties the child's life to the host's. It returns the descriptors for
  requests and for replies.
- `add_alias(handle, name)` makes a loaded library serve another name, and says whether it could.
- `library_names()` lists the loaded libraries. `Additions` names those that one open has added.
- `variables()` gives the environment variables.
- `descriptor_count()` counts the child's descriptors that could stand in the host's way.
- `set_dll_directories(folders)` gives the loader the host's folders, where those can change.
- `await_request(descriptor, seconds)` says whether the host has sent something within that time.
- `skip_loaded_destructors()` keeps a library's call of `exit` from running the destructors of the
  libraries that are loaded now, where the system can do that.
- `exit_normally(libraries, descriptor, data)` exits, and runs only the destructors of `libraries`,
  or all for None. Each library is a path and its `Binary.destructors`. Where an exit status can be
  lost, `data` is written after the last destructor.
- `leave()` ends the child without running any destructor.
"""

import sys

from .error import LoaderError as LoaderError

if sys.platform == "win32":
    from . import windows as _system
    from . import windows_changes as _changes
    from . import windows_child as _child
    from . import windows_child as _exit
    from . import windows_float as _float
else:
    from . import linux as _system
    from . import linux_changes as _changes
    from . import linux_child as _child
    from . import linux_exit as _exit
    from . import linux_float as _float

open_library = _system.open_library
as_cdll = _system.as_cdll
pin = _system.pin
has_global_symbol = _system.has_global_symbol
thread_stack_size = _system.thread_stack_size
main_stack_size = _system.main_stack_size
read_limits = _child.read_limits
change_counts = _changes.change_counts

flags_for = _system.flags_for
has_global_flag = _system.has_global_flag
runs_no_code = _system.runs_no_code
open_as = _system.open_as

become_child = _child.become_child
add_alias = _system.add_alias
library_names = _changes.library_names
Additions = _changes.Additions
descriptor_count = _child.descriptor_count
variables = _child.variables
set_limits = _child.set_limits
set_dll_directories = _child.set_dll_directories
await_request = _child.await_request
skip_loaded_destructors = _exit.skip_loaded_destructors
exit_normally = _exit.exit_normally
leave = _child.leave


class KeepFloatMode:
    """Restores the floating-point mode after a `with` block. `changed` says whether it had to."""

    changed = False

    def __enter__(self) -> "KeepFloatMode":
        self._saved = _float.get()
        return self

    def __exit__(self, *_: object) -> None:
        self.changed = _float.restore(self._saved)
