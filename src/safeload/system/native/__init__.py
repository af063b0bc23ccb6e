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

In a child:

- `become_child(arguments)` ties the child's life to the host's. It returns the descriptors for
  requests and for replies.
- `add_alias(handle, name)` makes a loaded library serve another name, and says whether it could.
- `close_library(handle)` gives a handle back.
- `footprint()` counts the child's libraries and descriptors.
- `write_at_exit(descriptor, data)` has bytes written after the last destructor, where an exit
  status can be lost.
- `leave()` ends the child without running any destructor.
"""

import sys

from .error import LoaderError as LoaderError

if sys.platform == "win32":
    from . import windows as _system
    from . import windows_float as _float
else:
    from . import linux as _system
    from . import linux_float as _float

open_library = _system.open_library
as_cdll = _system.as_cdll
thread_stack_size = _system.thread_stack_size
add_alias = _system.add_alias
close_library = _system.close_library
write_at_exit = _system.write_at_exit
pin = _system.pin
has_global_symbol = _system.has_global_symbol
become_child = _system.become_child
footprint = _system.footprint
leave = _system.leave


class KeepFloatMode:
    """Restores the floating-point mode after a `with` block. `changed` says whether it had to."""

    changed = False

    def __enter__(self) -> "KeepFloatMode":
        self._saved = _float.get()
        return self

    def __exit__(self, *_: object) -> None:
        self.changed = _float.restore_if_changed(self._saved)
