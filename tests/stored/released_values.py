"""Objects whose fingerprints, specs, chains and JSON, by 8c1a061, lie in reference/.

To write those files, run `python -m stored.released_values` in the way that every_job.py describes.
"""

import json
from functools import partial
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import optax
import sklearn
from sklearn.linear_model import Ridge

import nnft
from nnft import fields, learners, nn
from nnft import worldsheet as ws
from tests.stored import every_job
from tests.stored.every_job import IMAGES, LIBRARIES, MLP, RELU, ROUNDING, X, Y

REFERENCE = Path(__file__).parents[1] / "reference"
SEQUENCES = IMAGES[..., 0]
EDGES = nn.Edges([[0, 1], [1, 2]], [1.0, 0.5])

ACTIVATIONS = {
    name: getattr(nn, name)()
    for name in (
        *("Abs", "Cos", "Erf", "Exp", "Gabor", "Gaussian", "Gelu", "Hermite", "LeakyRelu"),
        *("Linear", "Monomial", "Polynomial", "Rbf", "RectifiedMonomial", "Relu", "Sigmoid"),
        *("Sign", "Silu", "Sin", "Softplus", "Tanh"),
    )
}
BRANCHES = [nn.Dense(4, 1.5)], [nn.Relu(), nn.Dense(4, 0.5, 0.25)]
ON_VECTORS = [
    nn.Dense(4, 1.5, 0.25, "standard"),
    nn.Concat(*BRANCHES),
    nn.Sum(*BRANCHES),
    nn.Product(*BRANCHES),
    nn.Residual(nn.Relu(), nn.Dense(4), skip=0.5, scale=0.25),
    nn.BatchNorm(0.125),
    nn.LayerNorm(0.125),
    nn.RmsNorm(0.125),
    nn.Dropout(0.25),
    nn.GatedLinear(4, "erf", 1.5, 0.25),
    nn.Scale(1.5, 0.25),
    nn.Softmax(),
    nn.Sequential(nn.LeakyRelu(0.25)).layers[0],
]
ON_SEQUENCES = [
    nn.Aggregate(EDGES),
    nn.Attention(4, 2, sigma_v=1.5, causal=True),
    nn.Gru(4, 1.5, 0.5, 0.25),
    nn.Lstm(4, 1.5, 0.5, 0.25),
    nn.Recurrent(4, "erf", 1.5, 0.5, 0.25),
    nn.Last(),
    nn.LinearMap(X[:2]),
    nn.PositionalEmbedding(0.5),
    nn.Slice(np.s_[:2]),
]
ON_IMAGES = [
    *(
        kind(4, (2, 2), (2, 1), "valid", 1.5, 0.25)
        for kind in (nn.Conv, nn.ConvLocal, nn.ConvTranspose)
    ),
    *(kind((2, 2), (1, 1)) for kind in (nn.AvgPool, nn.MaxPool, nn.SumPool)),
    nn.Flatten(),
    nn.GlobalAvgPool(),
    nn.GlobalSumPool(),
    nn.Resize((2, 2)),
]
LAYERS = {
    type(layer).__name__: (layer, x)
    for layers, x in ((ON_VECTORS, X[:2]), (ON_SEQUENCES, SEQUENCES), (ON_IMAGES, IMAGES))
    for layer in layers
}


def between_dense(layer, x):
    flat = [nn.Flatten()] if x.ndim > 2 and not isinstance(layer, READOUTS) else []
    return nn.Sequential(nn.Dense(4, 0.75, 0.25), layer, *flat, nn.Dense(1)), x


READOUTS = nn.Flatten | nn.GlobalAvgPool | nn.GlobalSumPool | nn.Last
NETWORKS = {name: between_dense(*case) for name, case in LAYERS.items()}
NETWORKS |= {name: between_dense(phi, X[:2]) for name, phi in ACTIVATIONS.items()}


def internal(module, name):
    """A part of `nnft learner`, which the release exported from `learners`."""
    home = (
        learners if hasattr(learners, name) else import_module(f"nnft.learners._sources.{module}")
    )
    return getattr(home, name)


def trained():
    return learners.from_training(MLP.apply, zeros(), X, optax.sgd(0.125), 4)


def zeros():
    shapes = jax.eval_shape(lambda key: MLP.init(key, (3,)), jax.random.key(0))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, "float32"), shapes)


UNIT = np.eye(4) * 2  # its decompositions are exact
HALVING = learners.Learner(every_job.HALVING.f, labels=8)
SCALE = dict(sigma_w=1.5, sigma_b=0.25)
MAKERS = {
    **{name: partial(lambda value: value, phi) for name, phi in ACTIVATIONS.items()},
    **{name: partial(lambda value: value, layer) for name, (layer, _) in LAYERS.items()},
    "Custom": lambda: nn.Custom(jax.numpy.tanh),
    "Inputs": lambda: nn.Inputs(SEQUENCES, np.ones((2, 3), bool)),
    **{
        name: partial(getattr(nn, name), [4, 4], "relu", **SCALE)
        for name in ("mlp", "cnn", "resnet", "rnn", "gnn", "transformer")
    },
    "myrtle": lambda: nn.myrtle(5, 4, **SCALE),
    "repeat": lambda: nn.repeat(2, nn.Dense(4), nn.Relu()),
    # Fields, spectra, potentials and chains
    "Anisotropic": lambda: fields.Anisotropic(2, partial(np.linalg.norm, axis=-1), 4.0),
    "Box": lambda: fields.Box((1.0, 2.0), (2, 2), True),
    "CompactBoson": lambda: fields.CompactBoson(1.5),
    "ComplexField": lambda: fields.ComplexField(fields.FreeScalar(2, components=2)),
    "ConformalNode": lambda: fields.ConformalNode(3, -2),
    "CosNet": lambda: fields.CosNet(fields.Massive(2, 1.0, 4.0), 4),
    "DefectNode": lambda: fields.DefectNode(3, 1, -2),
    "Dirac": fields.Dirac,
    "FieldStrength": lambda: fields.Maxwell().field_strength(),
    "FreeScalar": lambda: fields.FreeScalar(2),
    "Indexed": lambda: fields.FreeScalar(2, components=2).indexed(),
    "Interacting": lambda: fields.Interacting(fields.LatticeNet((2, 2)), fields.Quartic(1.0)),
    "LatticeNet": lambda: fields.LatticeNet((2, 2)),
    "LatticePhi4": lambda: fields.LatticePhi4((2, 2), 1.0, 1.0),
    "Massive": lambda: fields.Massive(2, 1.0, 4.0),
    "Maxwell": fields.Maxwell,
    "ModeNet": lambda: fields.ModeNet((4.0,), 2),
    "Modes": lambda: fields.Modes(X[:2], [1.0, 0.5]),
    "NetworkField": lambda: fields.NetworkField(
        jax.numpy.dot, partial(jax.random.normal, shape=(2,)), 2
    ),
    "NodeProduct": lambda: fields.ConformalNode(3, -1) * fields.ConformalNode(3, -2),
    "NodeSum": lambda: fields.ConformalNode(3, -2).sum(4, "gaussian"),
    "Oscillator": lambda: fields.Oscillator(modes=4),
    "PowerLaw": lambda: fields.PowerLaw(3, 1.0, 0.125),
    "PowerLawField": lambda: fields.PowerLawField(3, 1.0, 0.125),
    "Quartic": lambda: fields.Quartic(1.0, 0.5),
    "Radial": lambda: fields.Radial(2, np.ones_like, 4.0),
    "ShallowNet": lambda: fields.ShallowNet("erf", 2),
    "SpinningNode": lambda: fields.SpinningNode(3, 1),
    "Villain": lambda: fields.Villain(4, 0.75),
    "XY": lambda: fields.XY(4, 1.0),
    # Worldsheet
    "BC": ws.BC,
    "BetaGamma": ws.BetaGamma,
    "FreeBoson": ws.FreeBoson,
    "Majorana": ws.Majorana,
    "WZW-su2": ws.WZW,
    "WZW-su3": lambda: ws.WZW("su3"),
    **{f"String-{kind}": partial(ws.String, kind) for kind in ("bosonic", "super", "heterotic")},
    "Operator": lambda: ws.FreeBoson().vertex(0.5),
    "Insertion": lambda: ws.FreeBoson().phi.d()(2),
    # Learners
    "Learner": lambda: HALVING,
    "from_function": lambda: learners.from_function(np.sort, 8),
    "from_training": trained,
    "from_phases": lambda: learners.from_phases(
        MLP.apply, zeros(), X, [learners.Phase(optax.adam(0.125), 2)]
    ),
    "from_flow": lambda: learners.from_flow(MLP.apply, zeros(), X, 1.0, steps=4),
    "from_optimum": lambda: learners.from_optimum(optax.l2_loss, np.zeros(8), jax.numpy.tanh),
    "ridge_path": lambda: internal("ready_made", "ridge_path")(UNIT),
    "network_learner": lambda: internal("ready_made", "network_learner")(MLP, X, 4, 0.125),
    "from_sklearn": lambda: learners.from_sklearn(Ridge(), X),
    "lasso_path": lambda: internal("ready_made", "lasso_path")(UNIT, Y[:4]),
    "forest_path": lambda: internal("ready_made", "forest_path")(X),
    "family": lambda: learners.family([HALVING] * 2, [1.0, 2.0]),
    "in_units": lambda: internal("combined", "in_units")(HALVING, 1.0, 2.0),
    "distil": lambda: learners.distil(HALVING, HALVING),
    "smoothed": lambda: learners.smoothed(HALVING, 0.25, samples=4),
    "polchinski": lambda: learners.polchinski(HALVING, 0.25, samples=4),
    "rescaled": lambda: learners.rescaled(HALVING, Y, 0.5, 0.25, samples=4),
}
# These hold calculated tables, or code from other libraries.
ROUNDED = {
    *("Anisotropic", "ComplexField", "CosNet", "Dirac", "FieldStrength", "FreeScalar", "Indexed"),
    *("Massive", "Maxwell", "Radial", "ridge_path", "network_learner", "lasso_path"),
}
BORROWING = {
    *("Custom", "Anisotropic", "NetworkField", "Radial", "from_function", "from_training"),
    *("from_phases", "from_flow", "from_optimum", "network_learner", "from_sklearn", "lasso_path"),
    *("forest_path", "PowerLaw", "PowerLawField"),
}
VERSIONS = f"{LIBRARIES}-numpy-{np.__version__}-sklearn-{sklearn.__version__}"

CHAINS = {
    "villain": lambda: fields.Villain(4, 0.75).run(16, chains=4, warmup=16),
    "phi4": lambda: fields.LatticePhi4((2, 2), 1.0, 1.0).run(16, chains=4, warmup=16),
}
COMMANDS = {
    "report": f"report {RELU} --effort 0.01",
    "kernel": f"kernel {RELU}",
    "field": "field scalar --width 2 --samples 1000",
}


def kernel_of(net, x):
    """Exact where there is a limit, and else from a few seeded networks."""
    try:
        return np.array(nnft.kernels.kernel(net, x))
    except nnft.errors.NnftError:
        found = nnft.kernels.estimate(net, x, samples=32)
        return np.array([found.nngp.value, found.ntk.value])


def keys_of(data, path=""):
    """The path of every key in a JSON document."""
    if isinstance(data, list):
        return set().union(*(keys_of(item, f"{path}[]") for item in data))
    if not isinstance(data, dict):
        return set()
    return set().union(*({f"{path}.{k}"} | keys_of(v, f"{path}.{k}") for k, v in data.items()))


def _dump(name, table):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    (REFERENCE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _write():
    from nnft.sampling._fingerprint import fingerprint  # where that commit has it

    digests = {name: fingerprint(make()) for name, make in MAKERS.items()}
    _dump("fingerprints.json", {"versions": VERSIONS, "rounding": ROUNDING} | digests)
    specs = {
        name: {"spec": nn.to_spec(net), "kernel": kernel_of(net, x).tolist()}
        for name, (net, x) in NETWORKS.items()
    }
    _dump("specs.json", specs)
    results = {name: sorted(keys_of(every_job.command(line))) for name, line in COMMANDS.items()}
    _dump("result_keys.json", results)
    (REFERENCE / "chains").mkdir(exist_ok=True)
    estimates = {}
    for name, make in CHAINS.items():
        (run := make()).save(REFERENCE / "chains" / f"{name}.npz")
        estimates[name] = {
            key: [np.asarray(part).tolist() for part in (run[key].value, run[key].error)]
            for key in run.history
        }
    _dump("chains/estimates.json", estimates)


if __name__ == "__main__":
    _write()
