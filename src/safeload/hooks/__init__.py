"""Intercepts the native loads that Python code makes: extension modules, ctypes and cffi.

The guard uses this in the host. A child uses it to record the loads of an import.
"""

from __future__ import annotations

import _ctypes
import _imp
import ctypes

from .calls import Call as Call
from .calls import Intercept, describe_ctypes, describe_import, intercepted
from .cffi import CffiHooks
from .patches import Patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# ctypes keeps its own reference to the loading function, under a name that varies by release.
_CTYPES_FUNCTIONS = (
    (_ctypes, "dlopen"),
    (_ctypes, "LoadLibrary"),
    (ctypes, "_dlopen"),
    (ctypes, "_LoadLibrary"),
)


def install(intercept: Intercept) -> Callable[[], None]:
    """Send every load through `intercept(call, proceed)`. Return the function that undoes this.

    `proceed()` makes the original call.
    """
    patches = Patches()
    patches.wrap(_imp, "create_dynamic", intercepted(describe_import, intercept))
    for module, name in _CTYPES_FUNCTIONS:
        patches.wrap(module, name, intercepted(describe_ctypes, intercept))
    cffi_hooks = CffiHooks(patches, intercept)

    def uninstall() -> None:
        cffi_hooks.stop_waiting()
        patches.undo()

    return uninstall
