"""Running, reading and writing PyTorch, Flax and Equinox models."""
