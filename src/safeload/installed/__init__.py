"""What pip and conda have installed."""
