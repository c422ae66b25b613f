"""Cumulants that are averaged over many variables, each with its own mean."""

import numpy as np


def pooled_cumulants(n: np.ndarray, *sums: np.ndarray) -> np.ndarray:
    """k-statistics from power sums, averaged over the last axis: κ₂, and normalised κ₃ and κ₄.

    From the central moments m₂, m₃ and m₄ of n draws, the estimators without bias are

        k₂ = n·m₂/(n − 1)
        k₃ = n²·m₃/((n − 1)(n − 2))
        k₄ = n²·((n + 1)·m₄ − 3(n − 1)·m₂²)/((n − 1)(n − 2)(n − 3))

    and that of κ₂², by which k₄ is divided, is (k₂² − k₄/n)·(n − 1)/(n + 1).
    """
    mean, square, cube, fourth = np.array(sums) / n
    m2, m3 = square - mean**2, cube - mean * (3 * square - 2 * mean**2)
    m4 = fourth - mean * (4 * cube - mean * (6 * square - 3 * mean**2))
    k2, k3 = n * m2 / (n - 1), n**2 * m3 / ((n - 1) * (n - 2))
    k4 = n**2 * ((n + 1) * m4 - 3 * (n - 1) * m2**2) / ((n - 1) * (n - 2) * (n - 3))
    unbiased_square = (k2**2 - k4 / n) * (n - 1) / (n + 1)
    sizes = np.array([np.abs(k2) ** 1.5, unbiased_square]).mean(-1)
    return np.array([k2.mean(-1), *(np.array([k3, k4]).mean(-1) / np.where(sizes > 0, sizes, 1))])
