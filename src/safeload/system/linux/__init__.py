"""Linux, with glibc or musl. `system` states the contract."""
