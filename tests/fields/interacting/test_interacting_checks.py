"""An interacting theory is the one that was asked for, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

from nnft import fields
from nnft.errors import InputError
from nnft.fields._network import Network
from tests.support import assert_within_errors

UNIT = fields.Box(1, 3)


def line(params, x):
    return params[0] * x[0]


def normals(key):
    return jax.random.normal(key, (2,))


@pytest.mark.parametrize(
    ("init", "density"),
    [
        (normals, lambda w: -w @ w / 8),
        (normals, lambda w: -1.1 * w @ w / 2),
        (normals, lambda w: 0.2 * w[0] * w[1] - w @ w / 2),
        (normals, lambda w: jnp.log(w).sum()),
        (lambda key: jax.random.uniform(key, (2,)), lambda w: 0 * w[0]),
    ],
    ids=["another scale", "5% off", "correlated", "NaN", "no walls"],
)
def test_a_density_that_is_not_that_of_init_is_refused(init, density):
    field = fields.NetworkField(line, init, 1, 4, log_density=density)
    with pytest.raises(InputError, match="not the density of `init`"):
        fields.Interacting(field, fields.Quartic(1.0), UNIT).run()


def test_a_density_with_walls_is_accepted():
    field = fields.NetworkField(
        line,
        lambda key: jax.random.uniform(key, (1,), minval=-1),
        1,
        log_density=lambda w: jnp.where(jnp.abs(w[0]) < 1, 0, -jnp.inf),
    )
    a = np.linspace(-1, 1, 20001)
    exact = np.average(a**2 / 3, weights=np.exp(-(a**4)))
    assert_within_errors(fields.Interacting(field, fields.Quartic(120.0), UNIT).run().phi2, exact)


@pytest.mark.parametrize("periodic", [False, True])
def test_a_coarse_box_is_refused_and_the_one_it_names_is_right(periodic):
    field, quartic = fields.FreeScalar(1, 1.0, 10.0, 10**9), fields.Quartic(1.0)
    with pytest.raises(InputError, match="too coarse") as refusal:
        fields.Interacting(field, quartic, fields.Box(20, 8, periodic))
    points = int(str(refusal.value).split("needs points=(")[1].split(",")[0])
    theory = fields.Interacting(field, quartic, fields.Box(20, points, periodic))
    # δK(0) = −(λ/2) K(0) ∫K², which Parseval's theorem gives from the spectrum.
    once, twice = (
        integrate.quad(lambda k, n=n: (np.exp(-(k**2 + 1) / 100) / (k**2 + 1)) ** n, 0, 80)[0]
        / np.pi
        for n in (1, 2)
    )
    assert theory.first_order([[10.0]]).item() == pytest.approx(-once * twice / 2, rel=5e-3)


def test_a_torus_refines_its_grid_for_the_potential():
    def potential(phi):
        return -jnp.cos(12 * phi)

    net = fields.ModeNet(4, 1)
    assert fields.Interacting(net, fields.Quartic(1.0)).field.grid == net.grid == (5,)
    found = fields.Interacting(net, potential).reweight(20_000).log_partition_function
    x, theta = np.arange(128) / 32, np.random.default_rng(1).normal(size=(40_000, 3))
    k = np.pi / 2
    waves = np.array([x**0, np.cos(k * x), np.sin(k * x)])
    phi = theta * np.sqrt([1 / 4, *[1 / (2 + 2 * k**2)] * 2]) @ waves
    weights = np.exp(4 * np.cos(12 * phi).mean(1))
    assert_within_errors(found, np.log(weights.mean()), 4 * weights.std() / weights.mean() / 200)


def test_a_density_is_not_assumed_for_other_parameters():
    class Uniform(Network):
        def init(self, key, dtype):
            return jax.random.uniform(key, (1,), dtype)

        def apply(self, params, x):
            return params * x[:, 0]

    with pytest.raises(InputError, match="log_density"):
        Uniform(1).log_density(np.zeros(1))
