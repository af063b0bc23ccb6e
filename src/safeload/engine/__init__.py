"""Runs a load. Start with `load.py`, which shows the five steps.

`calls.py` has the entry points, which repeat a load if the host changes under it.
"""
