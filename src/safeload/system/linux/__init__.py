"""Linux, with glibc or musl. system/__init__.py states the contract that these modules meet."""
