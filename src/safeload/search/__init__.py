"""Step 2 of a load: finds the files that might be a target. Nothing here runs a library's code."""
