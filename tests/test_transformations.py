"""Calls of fields, worldsheet and learners under JAX's transformations, and after later edits."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.tree_util import Partial
from sklearn.linear_model import Ridge

from nnft import fields, learners, sampling
from nnft import worldsheet as ws
from nnft.errors import TracedError
from nnft.fields._topological.transition import winding_helicity
from nnft.learners._spectra.dyson import Perturbation, green

X, Y = np.array([[0.0, 0.0], [0.3, 0.1], [0.1, 0.4]]), np.array([0.3, -0.6, 0.5])
SPACE = np.column_stack([X, Y])
KEY = jax.random.key(0)
SCALAR, NODE = fields.FreeScalar(2, 1.0, 4.0, 4), fields.ConformalNode(3, -2)
BOSON, HALF = ws.FreeBoson(4), learners.Learner(lambda y: y / 2, 3)
SERIES = learners.Volterra.from_tensors([0.0, 1.0, 0.5])


def linear(params, x):
    return x @ params


def neuron(w, x):
    return w[0] * jnp.tanh(w[1:] @ x)


def three_normals(key):
    return jax.random.normal(key, (3,))


FIELDS = {
    "smooth": (SCALAR, X),
    "sharp": (fields.FreeScalar(2, 1.0, 4.0, 4, "rayleigh", regulator="sharp"), X),
    "power law": (fields.PowerLawField(2, 0.5, 0.3, 4), X),
    "modes": (fields.CosNet(fields.Modes(X, [1, 2, 3]), 4), X),
    "anisotropic": (
        fields.CosNet(fields.Anisotropic(2, lambda k: jnp.exp(-(k**2) @ Y[::2])), 4),
        X,
    ),
    "torus": (fields.ModeNet((2, 2), 2), X),
    "shallow": (fields.ShallowNet("gauss", 2, 4), X),
    "own": (fields.NetworkField(neuron, three_normals, 2, 4), X),
    "complex": (fields.ComplexField(fields.FreeScalar(2, 1.0, 4.0, 4, components=2)), X),
    "photon": (fields.Maxwell(3, 4.0, 4), SPACE),
    "strength": (fields.Maxwell(3, 4.0, 4).field_strength(), SPACE),
    "spinning": (fields.SpinningNode(3, 1), np.hstack([SPACE, np.eye(3), np.eye(3)[[1, 2, 0]]])),
    "nodes": (NODE.sum(3), SPACE),
    "defect": (fields.DefectNode(3, 1, -2), SPACE + 1),
    "compact": (fields.CompactBoson(1.2, modes=2), X),
}


@pytest.mark.parametrize("name", FIELDS)
def test_draws_are_pure_in_either_precision(name):
    field, x = FIELDS[name]

    def size(scale, field):
        return jnp.sum(jnp.abs(field.draw(KEY, scale * x.copy() + 0.01)) ** 2)

    in_float32 = jax.jit(lambda scale: size(scale, field))
    single = in_float32(1.0)
    assert single.dtype == np.float32 and 0 < single < np.inf
    with jax.enable_x64():  # with the field as an argument, as `measure` passes it
        both = eqx.filter_jit(jax.value_and_grad(size))
        below, at, above = (both(jnp.array(1.0 + step), field) for step in (-1e-6, 0, 1e-6))
        difference = float(above[0] - below[0]) / 2e-6
        assert float(at[1]) == pytest.approx(difference, rel=1e-5, abs=1e-8)


def test_draws_without_x64_have_the_variance_of_the_field():
    keys = jax.random.split(KEY, 4096)
    found = sampling.mean(np.square(jax.jit(jax.vmap(lambda key: SCALAR.draw(key, X)[0]))(keys)))
    assert abs(found.value - SCALAR.spectrum.variance) < 4 * found.error


REFUSING = {
    "mass": lambda a: fields.FreeScalar(2, a),
    "spectrum": lambda a: fields.Radial(1, lambda k: a / (1 + k**2)),
    "anisotropy": lambda a: fields.Anisotropic(1, lambda k: a * jnp.exp(-(k**2).sum(-1))),
    "weights": lambda a: fields.Modes([[1.0]], [a]),
    "lengths": lambda a: fields.ModeNet([a, 2], 2),
    "box": lambda a: fields.Box(a * jnp.ones(2), 2),
    "sigma": lambda a: fields.ShallowNet("erf", 2, 4, a),
    "points": lambda a: SCALAR.correlator(a * X),
    "kernel": lambda a: SCALAR.spectrum.kernel(a * X),
    "grid": lambda a: SCALAR.on_grid(4, a),
    "source": lambda a: fields.generating_functional(SCALAR, X, a * Y),
    "observable": lambda a: fields.expect(SCALAR, X, lambda phi: a * phi, 64),
    "move": lambda a: fields.check_symmetry(SCALAR, X, lambda x: x + a, samples=64),
    "coupling": lambda a: fields.LatticePhi4(2, 1.0, a),
    "potential": lambda a: fields.Interacting(fields.LatticeNet(2), lambda phi: a * phi**2),
    "own network": lambda a: sampling.measure(
        fields.NetworkField(lambda w, x: a * neuron(w, x), three_normals, 2), X, 2, 64
    ),
    "time": lambda a: fields.Oscillator().free_propagator(a),
    "moment": lambda a: NODE.moment(a * SPACE),
    "cross ratios": lambda a: NODE.g(a, 0.5),
    "block": lambda a: fields.conformal_block(3, -2, a, 0.5),
    "continued": lambda a: fields.continued_three_point(a, SPACE),
    "propagator": lambda a: fields.Dirac(2).propagator(a * X[1]),
    "flux": lambda a: fields.Maxwell(3).flux_variance(a * SPACE),
    "stiffness": lambda a: fields.Villain(4, a),
    "helicity": lambda a: winding_helicity(a),
    "radius": lambda a: fields.CompactBoson(a),
    "modulus": lambda a: fields.CompactBoson(1, a * 1j),
    "metric": lambda a: fields.buscher(a * np.eye(2), np.zeros((2, 2))),
    "insertion": lambda a: BOSON.phi(a),
    "charge": lambda a: BOSON.vertex(a),
    "coefficient": lambda a: a * BOSON.phi,
    "placed coefficient": lambda a: BOSON.phi(1) * a,
    "cutoff": lambda a: ws.FreeBoson(uv=a),
    "level": lambda a: ws.WZW("su2", a),
    "momenta": lambda a: ws.veneziano(-3 * a, -2),
    "labels": lambda a: HALF(a * Y),
    "push": lambda a: HALF.push(a * Y, np.eye(3)),
    "held": lambda a: learners.Learner(Partial(jnp.multiply, a)),
    "closed over": lambda a: learners.Learner(lambda y: a * y)(Y),
    "closed over, in chunks": lambda a: learners.jacobian(
        learners.Learner(lambda y: a * y), np.ones(600)
    ),
    "black box": lambda a: learners.from_function(lambda y: a * y)(Y),
    "noise": lambda a: learners.degrees_of_freedom(HALF, Y, a),
    "parameters": lambda a: learners.from_training(linear, a * X[1], X, optax.sgd(0.1)),
    "rate": lambda a: learners.from_training(linear, X[1], X, optax.sgd(a), 3)(Y),
    "inputs": lambda a: learners.from_flow(linear, X[1], a * X, 1.0),
    "table": lambda a: learners.from_sklearn(Ridge(), a * X),
    "start": lambda a: learners.from_optimum(lambda t, y: t @ t, a * X[1], jnp.sum),
    "series": lambda a: SERIES.polynomial([a]),
    "resummation": lambda a: learners.pade([1, 0.1, 0.01], a),
    "resolvent": lambda a: green(np.eye(2), 2 * a),
    "levels": lambda a: learners.Levels(0, [a], 1),
    "estimate": lambda a: sampling.of_means(Y) * a,
}


@pytest.mark.parametrize("name", REFUSING)
def test_other_calls_refuse_a_tracer(name):
    def call(a):
        REFUSING[name](a)
        return a

    with pytest.raises(TracedError):
        jax.grad(call)(1.0)


def test_a_learners_function_is_pure(x64):
    learner = learners.from_training(linear, X[1], X, optax.sgd(0.1), 3)
    np.testing.assert_allclose(jax.jacfwd(learner.f)(Y), learners.jacobian(learner, Y), atol=1e-14)


@pytest.mark.parametrize(
    "build",
    [
        lambda: learners.from_training(linear, X[1], X, optax.sgd(0.1), 3),
        lambda: learners.from_flow(linear, X[1], X, 1.0),
        lambda: learners.from_optimum(lambda w, y: ((X @ w - y) ** 2).sum(), X[1], lambda w: X @ w),
    ],
    ids=["training", "flow", "optimum"],
)
def test_a_learners_function_can_be_compiled(build, x64):
    learner = build()
    np.testing.assert_allclose(jax.jit(learner.f)(Y).ravel(), learner(Y), atol=1e-12)


KEEPING = {
    "modes": (lambda x, y: fields.Modes(x, np.abs(y, out=y)), lambda kept: kept.kernel(X)),
    "neuron": (
        lambda x, y: fields.NetworkField(Partial(lambda v, w, x: v @ w, y), three_normals, 2),
        lambda kept: kept.draw(KEY, jnp.asarray(X)),
    ),
    "insertion": (
        lambda x, y: y * BOSON.phi(y),
        lambda k: ws.correlator(k, BOSON.phi(0), samples=2).value,
    ),
    "partial": (lambda x, y: learners.Learner(Partial(jnp.multiply, y)), lambda kept: kept(Y)),
    "training": (
        lambda x, y: learners.from_training(linear, y[:2], x, optax.sgd(0.1), 3, at=x),
        lambda kept: kept.stages.member(0)(Y),
    ),
    "flow": (
        lambda x, y: learners.from_flow(linear, y[:2], x, 1.0),
        lambda kept: kept.stages.member(9)(Y),
    ),
    "estimator": (lambda x, y: learners.from_sklearn(Ridge(), x), lambda kept: kept(Y)),
    "frame": (
        lambda x, y: learners.from_sklearn(Ridge(), pd.DataFrame(x, copy=False)),
        lambda kept: kept(Y),
    ),
    "subspace": (
        lambda x, y: learners.restrict(learners.from_function(np.tanh), y, x),
        lambda kept: kept([1, 2]),
    ),
    "family": (lambda x, y: learners.family([HALF] * 3, y), lambda kept: kept.stages.values),
    "series": (lambda x, y: learners.Volterra(x, y[:2], 1), lambda kept: kept.polynomial([1, 2])),
    "spectrum": (lambda x, y: Perturbation(x[1:], x[:2]), lambda kept: kept.green(2)),
    "levels": (
        lambda x, y: learners.Levels(0, np.abs(y, out=y), 1),
        lambda kept: kept.capacities(),
    ),
    "memory": (lambda x, y: learners.Memory(x[1:], [0]), lambda kept: kept.trajectory([1, 2], 3)),
}


@pytest.mark.parametrize("name", KEEPING)
def test_later_edits_of_arguments_change_nothing(name):
    (make, use), x, y = KEEPING[name], X.copy(), Y.copy()
    kept = make(x, y)
    before = np.array(use(kept))
    x *= 3
    y += 1
    np.testing.assert_array_equal(use(kept), before)


def test_columns_to_predict_at_are_matched_by_name():
    table = pd.DataFrame(X, columns=["a", "b"])
    learner = learners.from_training(linear, X[1], table, optax.sgd(0.1), 3, at=table[["b", "a"]])
    plain = learners.from_training(linear, X[1], X, optax.sgd(0.1), 3, at=X)
    np.testing.assert_array_equal(learner(Y), plain(Y))
