"""Arranges for `_safeload_startup` to run just before `site`, and then imports the real module.

`encodings` is the only module that Python looks for on PYTHONPATH before `site` runs .pth files.
No stream and no codec exists yet, so nothing else can be imported now.
"""

import sys


class _SiteWatcher:
    """An import finder that finds nothing. It only notices the import of `site`."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        if name == "site":
            # A new list, since the import system is going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            __import__("_safeload_startup").before_site()


def _import_the_real_module():
    # type: () -> None
    whole_path = sys.path[:]
    folder = __file__[: __file__.rindex("encodings") - 1]
    sys.path[:] = [entry for entry in whole_path if entry != folder]
    try:
        __import__("encodings")
    finally:
        sys.path[:] = whole_path


_this_module = sys.modules.pop("encodings")  # Python 2 would clear a module that nothing refers to
_import_the_real_module()
if sys.version_info >= (3, 4) and not sys.flags.no_site:
    sys.meta_path.insert(0, _SiteWatcher())
