"""The engine: tries a plan in a child that mirrors the host, and commits the plan that passed.

Start with `load.py`, which shows the five steps of a load. docs/architecture.md is the guide.
The engine produces verdicts, and no words. `advice` explains the verdicts.
"""

from ..catalog import vendors as vendors  # fills the catalog; the engine uses no name of a vendor's
