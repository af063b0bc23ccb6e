"""Runs the user's Python in a child: an import in a mirror, or a function in a fresh process."""
