"""Reports on a process or a machine. Nothing here loads a library in the host."""
