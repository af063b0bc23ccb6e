"""The two sides of a marked test. The hooks that lead here are in `_safeload_pytest`.

In the host, `host` picks a `process` for the test's `marker`, and `relay` reports what happens.
In that process, `child` runs pytest again. `protocol` lists what the two sides exchange.
"""
