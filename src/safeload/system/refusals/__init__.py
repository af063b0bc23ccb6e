"""What it means when the system loader refuses a library.

`explain(error, path, bindings, missing)` reads the error from opening `path`. `bindings` are the
(user, provider) pairs that the load would make, and `missing` the (user, name) pairs for which no
file was found. It raises OSError if the machine, and not the file, is at fault.

`foresee(bindings)` gives a refusal that this system's loader cannot be relied on to make.
"""

import sys

from .refusal import Refusal as Refusal

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

explain = _system.explain
foresee = _system.foresee
