"""Bad arguments to `nn`, `theory`, `plot` and `report`, their limits, and how results show."""

import inspect

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import nnft
from nnft import nn, plot, report, theory
from nnft.errors import NnftError
from tests.support import X

NET = nn.mlp([8], "relu", 1.4)
GOOD = {
    "net": NET,
    "ensemble": NET,
    "x": X,
    "x_test": X,
    "y": X[:, 0],
    "activation": "relu",
    "sigma_w": 1.4,
    "sigma_b": 0.1,
    "noise": 0.1,
    "variance": 1.0,
    "correlation": 0.5,
    "depth": 5,
    "widths": [8],
    "width": 8,
    "channels": 8,
    "order": 4,
    "build": nn.mlp,
    "builders": {"mlp": nn.mlp},
    "source": NET,
    "eigenvalues": [1.0],
    "samples": 64,
    "ridge": 0.1,
    "coupling": [0.1, 0.2],
    "quantities": ["variance"],
    "rate": 0.1,
}
CALLS = [
    call
    for package in (nn, theory, plot)
    for name in package.__all__
    if inspect.isfunction(call := getattr(package, name)) and name not in ("from_model", "repeat")
] + [nnft.correlator, report.make, nn.Dense, nn.Conv, nn.Attention, nn.Recurrent, nn.Dropout]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_each_required_argument_refuses_nonsense(call):
    parameters = inspect.signature(call.__init__ if inspect.isclass(call) else call).parameters
    required = [n for n, p in parameters.items() if p.default is p.empty and n != "self"]
    for name in required:
        for bad in "nonsense", object(), [[1, 2], [3]], np.nan, np.full((4, 4), np.inf):
            with pytest.raises(NnftError):
                call(**{key: GOOD.get(key) for key in required} | {name: bad})


def nested(depth):
    layer = nn.Dense(4)
    for _ in range(depth):
        layer = nn.Residual(layer)
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.mlp(range(1, 10**15)), "10,000 hidden widths"),
        (lambda: nn.Conv(4, [1] * 9), "at most 8"),
        (lambda: nested(40), "at most 32 deep"),
        (lambda: nn.resnet([4], norm="pre"), "`norm` must be true or false"),
        (lambda: nn.mlp([10**8] * 2).init(jax.random.key(0), 4), "all its weights needs"),
        (lambda: NET.init(0, 4), "JAX key"),
        (lambda: NET.apply(X, X), "`params`"),
        (lambda: nnft.correlator(NET, X, 65), "from 1 to 64"),
        (lambda: nnft.correlator(NET, X, 63), "4\\^63 entries"),
        (lambda: nnft.correlator(NET, np.ones((500, 2)), 4), "at="),
        (lambda: theory.corrections(NET, X, ntk="no"), "`ntk`"),
        (lambda: theory.correlation_map("relu", 1, 0, 1, 3), "`correlation`"),
        (lambda: theory.diagnose(NET, np.ones((2, 2, 2))), "nn.Flatten"),
        (lambda: theory.survey(NET, X, effort=0), "`effort`"),
        (lambda: theory.gaussian_limit(nn.mlp, X, depths=[1, 10**9]), "`depths`"),
        (lambda: theory.coarse_grain(NET, np.ones((10**6, 1)), samples=200), "modes of 1,000,000"),
        (lambda: theory.coarse_grain(NET, np.ones((2001, 1)), "learned"), "at most 2,000"),
        (lambda: theory.sweep(X, x_test=X), "need targets"),
        (lambda: theory.sweep(X, width=range(1, 10**15)), "2,500 values"),
        (lambda: theory.sweep(X, activation="relu", samples=10**15), "`samples`"),
        (lambda: theory.train(NET, X, X[:, 0], steps=[]), "`steps`"),
        (lambda: report.make(NET, X, training="yes"), "theory.train"),
    ],
)
def test_limits_and_options_are_named(call, message):
    with pytest.raises(NnftError, match=message):
        call()


def test_results_fit_on_a_screen():
    deep = nn.mlp([8] * 100, "relu", 1.4)
    assert repr(deep) == (
        "Sequential(repeat(100, Dense(8, sigma_w=1.4), Relu()), Dense(1, sigma_w=1.4))"
    )
    ridge = theory.renormalised_ridge(np.ones(500), 10, 0.1)
    for result in theory.flow(deep, X), ridge, nn.mlp(range(1, 200)), nn.Inputs(np.ones((9, 9, 9))):
        assert len(repr(result)) < 700


class Hostile(nn.Relu):
    name = "=1+$\\x$<b>"

    def __init__(self, _):
        """It takes an argument, and so stays out of the table of names."""


def test_names_stay_text_and_tell_settings_apart():
    phis = [Hostile(0), nn.LeakyRelu(0.1), nn.LeakyRelu(0.5)]
    found = theory.sweep(X, activation=phis, depth=1, sigma_w=1.0, sigma_b=0.0, samples=0)
    made = report.SweepReport(found, source="<b>")
    names = dict.fromkeys(line.split(",")[0] for line in made.csv().splitlines()[1:])
    assert list(names) == ["'" + Hostile.name, "leaky_relu(0.1)", "leaky_relu(0.5)"]
    assert "<b>" not in found._repr_html_() + made.html()
    figure = plot.swept(found, ["kurtosis"], plot.new_axes(Figure()))
    assert figure.axes[0].get_xticklabels()[0].get_text() == r"=1+\$\x\$<b>"

    layers = [nn.Dense(10**7), phis[1], nn.Dense(10**7), phis[2], nn.Dense(1)]
    critical = theory.diagnose(nn.Sequential(*layers), X).critical_by_activation
    assert {name: init.sigma_w**2 for name, init in critical.items()} == pytest.approx(
        {"leaky_relu(0.1)": 2 / 1.01, "leaky_relu(0.5)": 2 / 1.25}
    )
