"""The empirical NNGP and NTK of a user's model."""
