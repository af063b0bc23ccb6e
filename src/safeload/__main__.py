"""`python -m safeload`."""

import sys

from .base.shadows import StandardLibraryFirst

with StandardLibraryFirst():
    from .commands.cli import main

sys.exit(main(is_script=False))
