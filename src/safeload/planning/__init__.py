"""Step 3 of a load: decides which files to open, and in which order. No library's code is run."""
