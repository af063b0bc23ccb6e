"""Turns the system loader's errors into causes.

`interpret(error, path, bindings, missing)` reads the error from opening `path`. `bindings` are the
(dependent, provider) pairs that the load would make. `missing` are the (dependent, name) pairs for
which no file was found. It raises OSError if the machine is at fault, and not the file.

`predict(bindings)` returns a refusal that this system's loader cannot be relied on to make.
"""

import sys

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

interpret = _system.interpret
predict = _system.predict
