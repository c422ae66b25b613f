import jax
import numpy as np
import pytest

import nnft
from nnft import kernels, nn
from nnft.errors import InputError, NoTheoryError, NumericalError, TooLargeError
from tests.support import X, cases, name

RELU = nn.mlp([64] * 3, "relu", 1.4, 0.1)


@pytest.mark.parametrize("case", cases("kernels"), ids=name)
def test_reference_kernels(case):
    found = nnft.kernel(nn.from_spec(case["layers"]), case["x1"], case["x2"])
    for kind, rtol in ("nngp", case["rtol_nngp"]), ("ntk", case["rtol"]):
        matrix = getattr(found, kind)
        np.testing.assert_allclose(matrix, case[kind], rtol=rtol, atol=1e-14)
        np.testing.assert_allclose(matrix, case["independent"][kind], rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_tiles_do_not_change_the_result(activation, x64):
    net = nn.mlp([64] * 3, activation, 1.4, 0.1)
    x = np.random.default_rng(0).normal(size=(600, 5))
    whole = nnft.kernel(net, x)
    np.testing.assert_array_equal(whole.ntk, whole.ntk.T)
    small = nnft.kernel(net, x[:70], x[530:], memory="3MB" if activation == "tanh" else "100kB")
    pure = jax.jit(net.kernel)(x[500:520], x[5:30])
    for kind in range(2):
        np.testing.assert_allclose(small[kind], whole[kind][:70, 530:], rtol=1e-10, atol=1e-12)
        np.testing.assert_allclose(pure[kind], whole[kind][500:520, 5:30], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("features", [3, 3072, 50_000])
def test_relu_ntk_is_exact_on_the_diagonal_and_at_duplicates(features):
    x = np.random.default_rng(0).uniform(size=(20, features)).repeat(2, axis=0)
    ntk = nnft.kernel(nn.mlp([8] * 50, "relu"), x).ntk
    expected = 51 * 2 * (x[::2] ** 2).mean(1)
    np.testing.assert_allclose(np.diag(ntk)[::2], expected, rtol=1e-12)
    np.testing.assert_allclose(np.diag(ntk, 1)[::2], expected, rtol=1e-12)


@pytest.mark.parametrize("activation", ["tanh", "erf", "sin"])
def test_chaos_does_not_amplify_rounding_on_the_diagonal(activation):
    nngp = nnft.kernel(nn.mlp([8] * 300, activation, 2.5, 0.1), X[[0, 0, 1]]).nngp
    expected = nnft.theory.fixed_point(activation, 2.5, 0.1).variance
    np.testing.assert_allclose(nngp[:2, :2], expected, rtol=1e-10)


@pytest.mark.parametrize("activation", ["relu", "gelu", "sin", "tanh"])
def test_gradients_match_finite_differences(activation, x64):
    x = np.vstack([X[:2], X[0], -X[1], 0 * X[0]])

    @jax.jit
    def total(sigma_w, x):
        kernel = nn.mlp([8, 8], activation, sigma_w, 0.0).kernel(x)
        return kernel.nngp.sum() + (0 if activation == "relu" else kernel.ntk.sum())

    direction = np.random.default_rng(0).normal(size=x.shape)
    by_sigma, by_x = jax.jit(jax.grad(total, (0, 1)))(1.7, x)
    if activation == "relu":
        direction[-1] = 0  # the kernel has a cusp at a zero input
    assert np.isfinite(by_x).all()
    difference = total(1.7 + 1e-5, x + 1e-5 * direction) - total(1.7 - 1e-5, x - 1e-5 * direction)
    assert float(by_sigma + (by_x * direction).sum()) == pytest.approx(
        float(difference) / 2e-5, rel=1e-5
    )


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh"])
def test_float32(activation):
    net = nn.mlp([8] * 3, activation, 1.4, 0.1)
    exact = nnft.kernel(net, X)
    for single in nnft.kernel(net, X, dtype="float32"), jax.jit(net.kernel)(X):
        assert single.ntk.dtype == np.float32
        np.testing.assert_allclose(single.ntk, exact.ntk, atol=2e-5 * exact.ntk.max())


def test_extreme_scales_are_right_or_refused():
    net = nn.mlp([8] * 3, "relu")
    for scale in 1e-120, 1e120:
        np.testing.assert_allclose(
            nnft.kernel(net, scale * X).ntk / scale**2, nnft.kernel(net, X).ntk
        )
    with pytest.raises(NumericalError, match=r"Layer \d+ .*overflows float64"):
        nnft.kernel(nn.mlp([8] * 200, "relu", 30.0), X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((RELU, X[0]), InputError, r"x1\[None, :\]"),
        ((RELU, X[:0]), InputError, "at least one"),
        ((RELU, X[:, :, None]), InputError, "reshape"),
        ((RELU, X, X[:, :3]), InputError, "3 features"),
        ((RELU, [[1, np.nan]]), InputError, r"x1\[0, 1\]` is nan"),
        ((RELU, [["a"]]), InputError, "real numbers"),
        ((RELU, X + 1j), InputError, "real numbers"),
        (("relu", X), InputError, "Expected a network"),
        ((nn.Sequential(nn.Dense(2), "relu", "erf"), X), NoTheoryError, "Layer 2 .*not Gaussian"),
        ((RELU, np.ones((10**7, 1))), TooLargeError, r"1\.6 PB"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        kernels.kernel(*arguments)
