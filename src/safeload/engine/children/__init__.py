"""The children that carry out plans, and how a child is kept like the host."""
