"""Intercepts the native loads that Python code makes: extension modules, ctypes and cffi.

The guard uses this in the host. A child uses it to record the loads of an import.
"""

from __future__ import annotations

import _ctypes
import _imp
import ctypes
from importlib import _bootstrap
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from .calls import Call as Call
from .calls import Intercept, around, describe_ctypes, describe_import, intercepted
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
    """Make every load within `with intercept(call)`. Return the function that undoes this."""

    patches, create_dynamic = Patches(), _imp.create_dynamic
    patches.wrap(_imp, "create_dynamic", intercepted(describe_import, intercept))
    wrapper = _imp.create_dynamic

    # An init function that warns counts stack frames to find its importer, so an import must have
    # just as many. This takes the place of the loader's method, and goes around the wrapper.
    def create_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> object:
        create = create_dynamic if _imp.create_dynamic is wrapper else _imp.create_dynamic
        with around(intercept, describe_import, spec):
            return _bootstrap._call_with_frames_removed(create, spec)  # type: ignore[attr-defined]

    patches.replace(ExtensionFileLoader, "create_module", create_module)
    for module, name in _CTYPES_FUNCTIONS:
        patches.wrap(module, name, intercepted(describe_ctypes, intercept))
    cffi_hooks = CffiHooks(patches, intercept)

    def uninstall() -> None:
        cffi_hooks.stop_waiting()
        patches.undo()

    return uninstall
