"""The inputs that commands use when they are given no file."""

import math

import numpy as np

from nnft.errors import InputError


def half_circle(shape: tuple[int, ...], count: int = 12) -> np.ndarray:
    """Inputs of mean square one, on a half circle through two orthogonal directions."""
    size, angles = math.prod(shape), np.linspace(0, np.pi, count, endpoint=False)
    if size < 2:
        raise InputError("The built-in inputs need at least two numbers each. Give --data.")
    plane = np.eye(2)
    if shape != (2,):
        plane = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 2)))[0].T
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return (np.sqrt(size) * circle @ plane).reshape(-1, *shape)
