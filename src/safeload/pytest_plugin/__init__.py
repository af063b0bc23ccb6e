"""The two sides of a marked test. The hooks that lead here are in `_safeload_pytest`."""
