"""Windows. `system` states the contract."""
