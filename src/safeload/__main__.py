"""`python -m safeload`."""

import sys

from .commands.cli import main

sys.exit(main(is_script=False))
