"""`safeload check`: will the native code of this environment work?

`check.py` shows the whole of it. Each stage yields `Finding`s, and `findings.merge` makes one
problem of those that have one root cause.
"""
