"""Finding files. Nothing here runs a library's code."""
