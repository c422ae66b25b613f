"""A learner's response to its labels."""
