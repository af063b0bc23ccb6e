"""The diagnosis of a failed plan: its closest cause, its culprit, and the remedies that work."""
