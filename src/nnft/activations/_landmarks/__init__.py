"""Finding the kinks, jumps and steep bends of an activation that a user has written."""
