"""Step 4 of a load: carries out a plan in a child that mirrors the host.

`probe.probe` is the one way to do that. `blame` and `culprit` are needed only after a failure.
"""
