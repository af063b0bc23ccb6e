"""The libraries that a process has loaded. Nothing here runs their code, or stops the process.

`residents()` lists this process's as `Resident` records, in load order. `modules(pid)` lists any
process's as `Module` records, in load order as far as that shows from outside; it raises
ProcessLookupError or PermissionError. Neither lists the program itself.
"""

import sys

from .resident import Resident as Resident

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

residents = _system.residents
modules = _system.modules
