"""The parts of the process boundary that `parent.py` and `child_probe.py` hand off.

Both sides follow `protocol` and `wire`.
In the host, `interpreter` builds the child's command, and `sending` prepares Python for it.
In the child, `opening` has the steps of every probe, and `threads` runs them confined or watched.
`health`, `importing`, `python_steps` and `link` are imported when a step first needs them.
"""
