"""Calls into the system loader.

Every probe waits for its child to import this package, so it does without even `functools`.

In both processes:

- `open_library(path, is_global, deepbind=False, lazy=False)` returns a handle, or raises
  LoaderError. `close_library(handle)` undoes it.
- `pin(name, is_global)` makes a loaded library stay for good, and returns its handle. It returns
  None if the library is gone, and never loads one.
- `has_global_symbol(name)` says whether a library opened now could bind that symbol.

In a child:

- `become_child(arguments)` ties the child's life to the host's. It returns the descriptors for
  requests and for replies.
- `footprint()` counts the child's libraries and descriptors.
- `leave()` ends the child without running any library's destructor.
"""

import sys

from .error import LoaderError as LoaderError

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

open_library = _system.open_library
close_library = _system.close_library
pin = _system.pin
has_global_symbol = _system.has_global_symbol
become_child = _system.become_child
footprint = _system.footprint
leave = _system.leave
