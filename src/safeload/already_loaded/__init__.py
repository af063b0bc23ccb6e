"""Lists the libraries that a process has loaded. Nothing here runs their code, or stops a process.

`libraries()` lists this process's as `LoadedLibrary` records, in load order.

`modules(pid)` lists any process's as `Module` records, in load order as far as that shows from
outside. It raises ProcessLookupError or PermissionError.

Neither lists the program itself. `importers` ties libraries to the imports that loaded them.
"""

import sys

from .library import LoadedLibrary as LoadedLibrary

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

libraries = _system.libraries
modules = _system.modules
