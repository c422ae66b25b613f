"""Kernels of PyTorch models, from the graph that autograd records."""
