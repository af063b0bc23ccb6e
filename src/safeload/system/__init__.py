"""Everything that differs between operating systems, except the list of loaded libraries.

Each package states its contract in its `__init__`, and has one file for each system:

- `native` opens a library, and sets up a child. Both the host and the child use it.
- `effects` observes what a library has changed in a child.
- `confinement` keeps a thread of a child from affecting anything outside the child.
- `process` starts, watches and ends a child.
- `loader` models the system loader's rules for names and folders.
- `refusals` interprets the system loader's errors.

`processor` lists the processor's features, for both systems.
"""
