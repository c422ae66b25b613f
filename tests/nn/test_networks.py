import json
from contextlib import suppress

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnft
from nnft import kernels, nn, sampling, theory
from nnft.errors import InputError, NoCriticalPointError, NoTheoryError
from nnft.nn import _spec
from nnft.nn._settings import parameters
from tests.support import X, assert_within_errors


def test_finite_network_follows_the_convention(x64):
    net = nn.mlp([5], "tanh", 1.3, 0.2, outputs=2)
    first, _, last = params = net.init(jax.random.key(0), 4)
    hidden = np.tanh(1.3 * X @ first["weight"].T / 2 + 0.2 * first["bias"])
    expected = 1.3 * hidden @ last["weight"].T / 5**0.5 + 0.2 * last["bias"]
    np.testing.assert_allclose(net.apply(params, X), expected, rtol=1e-13)


def test_gradients_of_finite_networks_average_to_the_ntk(x64):
    """With one hidden layer the mean empirical NTK has no finite-width bias."""
    net = nn.mlp([32], "gelu", 1.3, 0.4)

    def empirical(key):
        jacobian = jax.jacrev(lambda params: net.apply(params, X)[:, 0])(net.init(key, 4))
        flat = jnp.hstack([leaf.reshape(4, -1) for leaf in jax.tree.leaves(jacobian)])
        return flat @ flat.T

    draws = jax.jit(jax.vmap(empirical))(jax.random.split(jax.random.key(0), 4000))
    assert_within_errors(sampling.mean(draws), nnft.kernel(net, X).ntk)


def test_parameters_are_the_same_inside_and_outside_jit():
    net, key = nn.Sequential(nn.repeat(3, nn.Dense(4), "relu")), jax.random.key(0)
    assert eqx.tree_equal(jax.jit(lambda key: net.init(key, 4))(key), net.init(key, 4), atol=1e-6)


def test_mlp_defaults_are_critical():
    def sigmas(*arguments, **options):
        layer = nn.mlp([8], *arguments, **options).layers[-1]
        return layer.sigma_w, layer.sigma_b

    assert sigmas("tanh") == (1, 0)
    assert sigmas("relu") == pytest.approx((2**0.5, 0))
    assert sigmas("gelu") == pytest.approx((1.408211, 0.415839), abs=1e-6)
    assert sigmas("tanh", sigma_b=0.3) == pytest.approx((1.395584, 0.3), abs=1e-6)
    assert sigmas("softplus", sigma_w=1.1) == (1.1, 0)
    with pytest.raises(NoCriticalPointError, match="Choose sigma_w"):
        nn.mlp([8], "softplus")


def test_a_network_can_be_built_and_differentiated_under_jit():
    @jax.jit
    @jax.grad
    def slope(sigma_w):
        return nn.mlp([8], "relu", sigma_w).kernel(X[:1]).nngp[0, 0]

    assert float(slope(1.5)) == pytest.approx(2 * 1.5**3 * np.mean(X[0] ** 2), rel=1e-4)


def test_spec_round_trip():
    net = nn.Sequential(nn.Dense(8, 1.2, 0.1), nn.LeakyRelu(0.2), nn.Dense(4), "gelu", nn.Dense(1))
    spec = json.loads(json.dumps(nn.to_spec(net)))
    assert spec["version"] == 1
    assert eqx.tree_equal(nn.from_spec(spec), net)
    with pytest.raises(InputError, match="Python code"):
        nn.to_spec(nn.Sequential(nn.Dense(2), jnp.square))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([], "list of 1 to"),
        ({"layers": []}, '"version"'),
        ({"version": 2, "layers": []}, "version 2"),
        ([{"width": 3}], 'Layer 0 .* needs a "type"'),
        ([{"type": "relu"}, {"type": "dence"}], "Layer 1 .* unknown type 'dence'"),
        ([{"type": "dense"}], "'width' is missing"),
        ([{"type": "dense", "width": 3, "sigma": 1}], "unknown key 'sigma'"),
        ([{"type": "dense", "width": 0}], r"Layer 0 \(dense\).*`width`"),
        ([{"type": "dense", "width": 3, "sigma_w": -1}], "`sigma_w`"),
        ([{"type": "dense", "width": 3, "sigma_b": float("nan")}], "`sigma_b`"),
        ([{"type": "relu", "slope": 0.1}], "unknown key 'slope'"),
    ],
)
def test_bad_specs_name_the_cause(spec, message):
    with pytest.raises(InputError, match=message):
        nn.from_spec(spec)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["dense", "relu", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "width", "sigma_w", "version", "layers"]), inner)
    ),
    max_leaves=8,
)


@given(JSON | st.builds(lambda w, s: [{"type": "dense", "width": w, "sigma_w": s}], JSON, JSON))
def test_any_json_gives_a_network_or_an_input_error(spec):
    try:
        net = nn.from_spec(spec)
    except InputError:
        return
    assert eqx.tree_equal(nn.from_spec(nn.to_spec(net)), net)


def settings(kind):
    """Any of a layer's own keys, with values that are plausible for some of them."""
    value = (
        st.sampled_from([1, 2, 0.5, True, [2, 2], [[1, 0], [0, 1]], "same", "tanh", None]) | JSON
    )
    inner = st.deferred(lambda: LAYERS)
    own = {"layers": inner, "branches": st.lists(inner, min_size=2, max_size=2)}
    keys = {key: (own.get(key, value), p.default is p.empty) for key, p in parameters(kind).items()}
    required, optional = (
        {k: v for k, (v, r) in keys.items() if r is need} for need in (True, False)
    )
    return required, optional


LAYERS = st.lists(
    st.one_of(
        st.fixed_dictionaries({"type": st.just(name), **required}, optional=optional)
        for name, kind in _spec._kinds().items()
        if kind.__module__.startswith("nnft")
        for required, optional in [settings(kind)]
    ),
    min_size=1,
    max_size=2,
)


@hypothesis.settings(max_examples=200)
@given(LAYERS)
def test_any_settings_of_any_layer_survive_json_or_give_an_input_error(spec):
    try:
        net = nn.from_spec(spec)
    except InputError:
        return
    assert eqx.tree_equal(nn.from_spec(json.loads(json.dumps(nn.to_spec(net)))), net)
    for shape in (4,), (4, 2), (4, 4, 2):
        with suppress(InputError):
            assert min(net.output_shape(shape)) > 0


class Doubled(nn.Layer):
    def apply(self, params, h):
        return 2 * h


class Centred(nn.Layer):
    def apply(self, params, h):
        return h - h.mean(0)


def test_own_layer_is_measured_and_theory_points_to_measure():
    net = nn.Sequential(nn.Dense(16), Doubled(), nn.Dense(1))
    assert_within_errors(nnft.measure(net, X, 2), X @ X.T)
    with pytest.raises(NoTheoryError, match=r"Layer 1 .*Doubled.*nnft\.measure"):
        kernels.kernel(net, X)
    with pytest.raises(NoTheoryError, match=r"Layer 1 .*nnft\.measure"):
        theory.vertex(net, X, method="recursion")


def test_chosen_entries_keep_all_inputs_of_a_layer_that_mixes_them():
    net = nn.Sequential(nn.Dense(16), Centred(), nn.Dense(1))
    expected = ((X[0] - X.mean(0)) ** 2).mean()
    assert_within_errors(nnft.measure(net, X, 2, at=[(0, 0)]), expected)
