"""Kernels of huge, tiny and nearly parallel inputs, and of narrow dtypes."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import nnft
from nnft import nn
from nnft.errors import NumericalError


def formulas(a, b, k):
    """⟨φφ⟩ for variances a and b and the covariance k."""
    det, wide = a * b - k * k, (1 + 2 * a) * (1 + 2 * b) - 4 * k * k
    blur = (1 + a) * (1 + b)
    orthant = 0.25 + mpmath.asin(k / mpmath.sqrt(blur)) / (2 * mpmath.pi)
    rest = (k * k + a * b * (blur - k * k)) / blur / mpmath.sqrt(blur - k * k) / (2 * mpmath.pi)
    return {
        "erf": 2 / mpmath.pi * mpmath.asin(k / mpmath.sqrt((a + 0.5) * (b + 0.5))),
        "gelu": k * orthant + rest,
        "gaussian": 1 / mpmath.sqrt(wide),
        "gabor": mpmath.exp(-((a + b) / 2 + 2 * det) / wide) * mpmath.sinh(k / wide) / wide**0.5,
        "sin": mpmath.exp(-(a + b) / 2) * mpmath.sinh(k),
        "rbf": mpmath.exp(2 * k - a - b),
    }


@mpmath.workdps(120)
def exact(activation, x, sigma_w=1.5, sigma_b=0.1):
    """Both kernels of one hidden layer. By Price's theorem ⟨φ′φ′⟩ = ∂⟨φφ⟩/∂k."""
    x, weight, bias = mpmath.matrix(x.tolist()), mpmath.mpf(sigma_w) ** 2, mpmath.mpf(sigma_b) ** 2
    gram, found, step = weight * x * x.T / x.cols + bias, [], mpmath.mpf("1e-60")
    for i, j in np.ndindex(x.rows, x.rows):
        value, moved = (
            formulas(gram[i, i], gram[j, j], gram[i, j] - d)[activation] for d in (0, step)
        )
        nngp = weight * value + bias
        found.append([nngp, nngp + weight * (value - moved) / step * gram[i, j]])
    return np.array(found, float).T.reshape(2, x.rows, x.rows)


def rows(size):
    row = size * np.array([0.8, -0.5, 0.3])
    return np.array([row, -row, row, row + np.array([0.5, 0.25, 0]), 2 * row, row[::-1]])


def assert_close(found, expected, tolerance):
    sizes = np.sqrt(np.diagonal(expected, 0, 1, 2))
    errors = np.abs(np.array(found) - expected) / sizes[:, :, None] / sizes[:, None]
    assert errors.max() < tolerance


@pytest.mark.parametrize("activation", ["erf", "gelu", "gaussian", "gabor", "sin", "rbf"])
def test_nearly_parallel_inputs_of_any_size(activation):
    for size in 1e3, 1e6, 1e9:
        found = nnft.kernel(nn.mlp([8], activation, 1.5, 0.1), rows(size))
        assert_close(found, exact(activation, rows(size)), 1e-6)


def test_the_pure_kernel_keeps_the_bias_beside_huge_inputs(x64):
    def ntk(sigma_b):
        return nn.mlp([8], "erf", 1.5, sigma_b).kernel(rows(1e9)[:2]).ntk[0, 1]

    up, middle, down = (
        exact("erf", rows(1e9)[:2], 1.5, 0.1 + d)[1, 0, 1] for d in (1e-5, 0, -1e-5)
    )
    found = jax.jit(jax.value_and_grad(ntk))(0.1)
    np.testing.assert_allclose(found, [middle, (up - down) / 2e-5], rtol=1e-7)


def test_large_inputs_in_float32():
    x = rows(1e4).astype(np.float32)
    found = jax.jit(nn.mlp([8], "erf", 1.5, 0.1).kernel)(x)
    assert_close(found, exact("erf", x.astype(float)), 1e-3)


def test_an_integrated_activation_tells_large_inputs_apart():
    found = nnft.kernel(nn.mlp([8], jax.scipy.special.erf, 1.5, 0.1), rows(1e6))
    assert_close(found, exact("erf", rows(1e6)), 1e-4)  # as the manual states


def test_the_sign_sees_a_tiny_angle():
    found = nnft.kernel(nn.mlp([8] * 2, "sign", 1.0, 0.0), [[1.0, 0.0], [1.0, 1e-9]]).nngp[0, 1]
    assert 1 - found == pytest.approx(2 / np.pi * np.arccos(1 - 2e-9 / np.pi), rel=1e-6)


def test_an_angle_that_is_lost_is_refused():
    net = nn.Sequential(nn.Dense(8), "relu", nn.Dense(8, 1.5, 0.1), "erf", nn.Dense(1))
    with pytest.raises(NumericalError, match=r"Layer 3.*parallel to within rounding"):
        nnft.kernel(net, rows(1e9))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.uint8, np.int64])
def test_pixels_of_any_dtype(dtype):
    net = nn.mlp([8] * 2, "relu", 1.4, 0.1)
    x = np.random.default_rng(0).integers(256, size=(3, 784))
    expected = nnft.kernel(net, x.astype(float))
    np.testing.assert_allclose(net.kernel(jnp.asarray(x.astype(dtype))), expected, rtol=1e-5)
    np.testing.assert_allclose(nnft.kernel(net, x.astype(dtype)), expected, rtol=1e-12)


def test_layers_keep_copies_of_their_arrays():
    random = np.random.default_rng(0)
    x, graph, matrix = random.normal(size=(2, 3, 2)), random.random((3, 3)), random.random((3, 3))
    covariance, weights, mask = np.eye(3) + 1, np.ones(2), np.ones((2, 3), bool)
    edges = nn.Edges([[0, 1], [1, 2]], weights)
    mixing = nn.Aggregate(graph), nn.LinearMap(matrix), nn.Aggregate(edges)
    net = nn.Sequential(nn.Dense(4), nn.PositionalEmbedding(1.0, covariance), *mixing, nn.Flatten())
    inputs = nn.Inputs(x, mask)
    before = nnft.kernel(net, inputs)
    for edited in x, graph, matrix, covariance, weights, mask:
        edited[:] = 0
    np.testing.assert_array_equal(nnft.kernel(net, inputs), before)
