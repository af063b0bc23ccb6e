"""Steps that only a child runs. `child_probe.py` imports each module when it is first needed."""
