"""All that differs between operating systems, but for the list of loaded libraries.

Each room states its contract in its `__init__`, and has one file for each system:

- `native`: opening a library, and becoming a child. Both sides of the probe use it.
- `process`: starting, watching and ending a child.
- `loader`: the system loader's rules for names and folders.
- `refusals`: what the system loader's errors mean.
"""
