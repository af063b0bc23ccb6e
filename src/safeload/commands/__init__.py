"""What each public call, and each command, does with the engine. `cli` is the command line."""
