"""Running the user's Python in a child."""
