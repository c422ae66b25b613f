"""A small call of every job that took `checkpoint=` in 8c1a061, and the writer of its files.

The finished checkpoints lie in reference/every_job, compressed. Of one that is too large, only the
outline is kept. A changed call no longer matches its file, so leave the calls as they are. To write
the files of other versions of Python or JAX, run this script with that commit's nnft, and
with the environment that conftest.py sets for --quick-compile.
"""

import hashlib
import json
import lzma
import operator
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
from jax.tree_util import Partial
from scipy import special

import nnft
from nnft import cli, fields, kernels, learners, nn, report, theory
from nnft import worldsheet as ws

FOLDER = Path(__file__).parents[1] / "reference" / "every_job"
# What is derived from these has the same bits on every processor, as a checkpoint demands.
X = (np.arange(24.0).reshape(8, 3) * 7 % 11 - 5) / 4
Y = X[:, 0] - X[:, 1] / 2
PAIR = np.array([[2.0, 0, 0, 0], [2.0, 2.0, 0, 0]])
IMAGES = (np.arange(18.0).reshape(2, 3, 3, 1) * 7 % 11 - 5) / 4
POINTS = np.array([[0, 1.0], [0.5, 0.25]])

MLP = nn.mlp([8], "relu", 1.5, 0.25)
CNN = nn.cnn([2], "relu", 1.5, 0.25)
RESNET = nn.resnet([4], "relu", 1.5, 0.25)
SUM = nn.Sequential(
    nn.Dense(4), nn.Sum([nn.Relu(), nn.Dense(4)], [nn.Dense(4, 0.5)]), nn.Relu(), nn.Dense(1)
)
HALVING = learners.Learner(Partial(operator.matmul, np.eye(8) / 2))
SIZES = dict(widths=(4, 8, 16), depths=(1, 2))
CHAINS = dict(chains=4, warmup=16)
RELU = "--activation relu --depth 1 --width 8 --sigma-w 1.5 --sigma-b 0.25"

LARGEST_FILE = 16_000
ANY = "any"
PYTHON = sys.implementation.cache_tag
LIBRARIES = f"jax-{jax.__version__}-optax-{optax.__version__}"
# NumPy 2.2 and 2.4 round the nodes of Gauss's rule differently.
NODES = "nodes-" + hashlib.sha256(np.array(np.polynomial.legendre.leggauss(4))).hexdigest()[:8]


def _rounding():
    """A mark of how this machine's NumPy, SciPy and BLAS round."""
    x = np.arange(1.0, 1025).reshape(32, 32) / 97
    y = np.sin(x * x)
    probes = y, np.exp(x), np.log(x), x**0.3, special.j0(x), y @ y, np.linalg.eigh(y)[1]
    return "rounding-" + hashlib.sha256(np.array(probes).tobytes()).hexdigest()[:8]


ROUNDING = _rounding()


class Job(NamedTuple):
    call: Callable
    """Takes `checkpoint=`, and the keywords of `first` or of `more`."""
    first: dict
    more: dict | None
    """A larger count, to which the file can be continued."""
    folder: str
    """Named after whatever else the fingerprint depends on."""


def job(function, *args, grow=None, folder=ANY, **keywords):
    """`grow` is a count's keyword, its value in the file, and a larger one."""
    name, first, more = grow or (None, None, None)
    first, more = ({name: first}, {name: more}) if grow else ({}, None)
    return Job(partial(function, *args, **keywords), first, more, folder)


def command(line, **options):
    """The JSON that the command prints, in a folder with the table data.csv."""
    words = [*line.split(), *(f"--{name}={value}" for name, value in options.items()), "--json"]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        np.savetxt("data.csv", np.c_[X, Y], delimiter=",", header="a,b,c,y", comments="")
        with (
            Path("printed").open("w", encoding="utf-8") as printed,
            redirect_stdout(printed),
            mock.patch("sys.argv", ["nnft", *words]),
            suppress(SystemExit),  # 1 after a short run; a refusal prints no JSON
        ):
            cli.main()
        return json.loads(Path("printed").read_bytes())


def signs():
    return jax.tree.map(np.sign, MLP.init(jax.random.key(0), X.shape[1:]))


def trained_with(optimizer, **options):
    learner = learners.from_training(MLP.apply, signs(), X, optimizer, 4)
    return learners.degrees_of_freedom(learner, Y, method="probes", **options)


def batch_noise(**options):
    return learners.sgd_against_gd(
        MLP.apply, signs(), X, optax.sgd(0.125), 2, Y, batch_size=4, **options
    )


def of_width(width, depth=1):
    return nn.mlp([width] * depth, "erf", 1.5, 0.25)


def scan(function, **options):
    return function(theory.diagnose(MLP, PAIR), **options)


def page(net, x, **options):
    return report.make(net, x, **options).to_dict()


DRAWS, FEW = ("samples", 64, 96), dict(samples=2)
STEPS, EFFORT, NETWORKS = ("steps", 16, 32), ("effort", 0.01, 0.02), ("networks", 8, 12)
TRAINING = dict(learning_rate=0.125, steps=2)
BOSON, LATTICE = ws.FreeBoson(8, 0.5, 64), fields.LatticePhi4((2, 2), 1.0, 1.0)
SCALAR = fields.FreeScalar(2, 1.0, 4.0, 4)

JOBS = {
    "measure-resnet": job(nnft.measure, RESNET, PAIR, 2, grow=DRAWS),
    "measure-sum": job(nnft.measure, SUM, PAIR, 2, grow=DRAWS),
    "measure-cnn": job(nnft.measure, CNN, IMAGES, 2, grow=DRAWS),
    "measure-scalar": job(nnft.measure, SCALAR, POINTS, 2, grow=DRAWS),
    "kernels.sample": job(kernels.sample, MLP, PAIR, grow=DRAWS),
    "kernels.estimate": job(kernels.estimate, CNN, IMAGES, grow=("samples", 32, 48)),
    # Theory
    "diagnose": job(theory.diagnose, MLP, PAIR),
    "survey": job(theory.survey, RESNET, PAIR, grow=EFFORT),
    "scan_widths": job(scan, theory.scan_widths, widths=(4, 8, 16), effort=0.01, folder=NODES),
    "scan_weights": job(scan, theory.scan_weights, effort=0.01, folder=NODES),
    "scan_flows": job(scan, theory.scan_flows, effort=0.01, folder=NODES),
    "symmetries": job(theory.symmetries, MLP, PAIR, grow=DRAWS),
    "measure_beta": job(theory.measure_beta, "relu", 1.5, width=8, grow=DRAWS),
    "measure_posterior_mean": job(
        theory.measure_posterior_mean,
        MLP,
        PAIR,
        Y[:2],
        PAIR[:1] / 2,
        noise=4.0,
        grow=("samples", 320, 384),
    ),
    "gaussian_limit": job(theory.gaussian_limit, nn.mlp, PAIR, **SIZES, grow=DRAWS),
    "compare": job(theory.compare, {"mlp": nn.mlp}, PAIR, **SIZES, grow=DRAWS),
    "coarse_grain": job(theory.coarse_grain, MLP, X, modes=4, grow=("samples", 128, 192)),
    "train-adam": job(
        theory.train,
        MLP,
        X,
        Y,
        optimizer=optax.adam(0.125),
        steps=2,
        grow=NETWORKS,
        folder=LIBRARIES,
    ),
    "train-resnet": job(theory.train, RESNET, X, Y, **TRAINING, grow=NETWORKS),
    "report.make": job(page, MLP, PAIR, effort=0.01),
    "report.make-survey": job(page, SUM, PAIR, effort=0.01),
    # Learners
    "jacobian": job(learners.jacobian, HALVING, Y),
    "hat_matrices": job(learners.hat_matrices, HALVING, Y, nodes=4, folder=NODES),
    "mean_nonlinearity": job(learners.mean_nonlinearity, HALVING, Y, 0.5, **FEW),
    "label_influence": job(learners.label_influence, HALVING, Y),
    "leverage": job(learners.leverage, HALVING, Y),
    "leave_one_out": job(learners.leave_one_out, HALVING, Y),
    "leading_response": job(learners.leading_response, HALVING, Y, rank=2),
    "capacity": job(learners.capacity, HALVING, Y, 0.5, grow=("samples", 8, 16)),
    "sure": job(
        learners.sure,
        learners.family([HALVING] * 2, [1, 2]),
        Y,
        0.5,
        method="probes",
        grow=("probes", 4, 6),
    ),
    "study": job(learners.study, HALVING, Y, 0.5, probes=4, rank=2),
    "volterra": job(learners.volterra, HALVING, Y, 2),
    "dressed": job(
        learners.dressed, learners.Learner(Partial(operator.matmul, np.eye(2) / 2)), Y[:2], 0.5, 2
    ),
    "perturbation": job(learners.perturbation, HALVING, Y),
    "effective_medium": job(learners.effective_medium, HALVING, np.array([Y, -Y]), 2j),
    "capacity_flow": job(learners.capacity_flow, HALVING, Y, 0.5, fractions=(0, 0.5), samples=4),
    "grade_profile": job(learners.grade_profile, HALVING, Y, 0.5, order=2, grow=("samples", 4, 6)),
    "grade_energies": job(learners.grade_energies, HALVING, Y, 0.5, order=2, samples=4),
    "harmonics": job(learners.harmonics, HALVING, Y, 0.5, **FEW),
    "optimal_coordinates": job(learners.optimal_coordinates, HALVING, Y, 0.5, samples=4),
    "from_training-adam": job(
        trained_with, optax.adam(0.125), grow=("probes", 4, 6), folder=LIBRARIES
    ),
    "from_training-momentum": job(trained_with, optax.sgd(0.125, 0.5), probes=4, folder=LIBRARIES),
    "sgd_against_gd": job(batch_noise, order=1, **FEW, folder=LIBRARIES),
    "order_scaling": job(
        learners.order_scaling,
        of_width,
        X,
        Y,
        optax.sgd(0.125),
        2,
        widths=(2, 4),
        order=2,
        samples=4,
        folder=f"{PYTHON}-{LIBRARIES}",
    ),
    "feature_learning": job(
        learners.feature_learning,
        of_width,
        X,
        Y,
        optax.sgd(0.125),
        2,
        widths=(2, 4),
        **FEW,
        folder=f"{PYTHON}-{LIBRARIES}",
    ),
    # Fields
    "XY.run": job(fields.XY(4, 1.0).run, **CHAINS, grow=STEPS),
    "LatticePhi4.run": job(LATTICE.run, **CHAINS, grow=STEPS),
    "LatticePhi4.reweight": job(LATTICE.reweight, grow=("samples", 384, 512)),
    "LatticePhi4.measure": job(LATTICE.measure, np.array([[0, 0], [0, 1]]), samples=256),
    "ConformalNode.measure": job(fields.ConformalNode(2, -2).measure, POINTS, grow=DRAWS),
    "on_grid": job(SCALAR.on_grid, (4, 4), 0.25, grow=("samples", 2, 3)),
    "expect-kinked": job(fields.expect, MLP, PAIR, jax.nn.relu, grow=DRAWS, folder=LIBRARIES),
    "check_duality": job(fields.check_duality, 1.5, grow=("samples", 1000, 1500)),
    "locate_transition": job(fields.locate_transition, fields.Villain, (4, 8), atol=0.5),
    # Worldsheet
    "correlator": job(ws.correlator, BOSON.phi.d()(2), BOSON.phi.d()(0), grow=DRAWS),
    "central_charge": job(BOSON.central_charge, grow=DRAWS),
    "veneziano": job(ws.veneziano, -3.0, -2.5, samples=256),
    "four_gluons": job(ws.four_gluons, -1.0, -0.5, samples=256),
    "virasoro_shapiro": job(ws.virasoro_shapiro, -5.25, -5.25, samples=256),
    "kz_block": job(ws.WZW("su2", 1).kz_block, 0.5, width=1024, samples=256),
    "critical_dimension": job(ws.String("bosonic").critical_dimension, samples=16),
    # Commands
    "nnft-report": job(command, f"report {RELU} --data data.csv --drop y --rows 2 --effort 0.01"),
    "nnft-report-train": job(
        command,
        f"report {RELU} --data data.csv --target y --rows 2 --effort 0.01 --train --steps 2 "
        "--optimizer adam --learning-rate 0.125",
        grow=NETWORKS,
        folder=LIBRARIES,
    ),
    "nnft-kernel": job(
        command, f"kernel {RELU} --data data.csv --drop y", grow=("samples", 32, 48)
    ),
    "nnft-kernel-standardized": job(
        command, f"kernel {RELU} --data data.csv --drop y --standardize", grow=("samples", 32, 48)
    ),
    "nnft-sweep": job(command, f"sweep {RELU} --data data.csv --drop y", grow=DRAWS),
    "nnft-learner": job(
        command,
        "learner --data data.csv --target y --sigma 0.5 --width 2 --steps 4 --rate 0.125 "
        "--probes 2",
        folder=LIBRARIES,
    ),
    "nnft-field-scalar": job(command, "field scalar --width 2", grow=("samples", 1000, 1500)),
    "nnft-field-phi4": job(command, "field phi4 --size 2", grow=STEPS),
    "nnft-field-oscillator": job(command, "field phi4 --beta 1 --steps 16"),
    "nnft-field-cft": job(command, "field cft --dim 2 --samples 1000"),
    "nnft-field-xy": job(command, "field xy --stiffness 0.75 --size 4 --steps 16"),
    "nnft-field-transition": job(command, "field xy --sizes 4 8 --atol 0.5"),
    "nnft-field-duality": job(command, "field duality --radius 1.5 --samples 1000"),
    "nnft-field-boson": job(command, "field boson --width 8 --uv 0.5 --ir 64 --samples 16"),
    "nnft-field-wzw": job(command, "field wzw --samples 8"),
    "nnft-field-string": job(command, "field string --samples 256"),
}


_NOISE = "the label noise now has a random stream of its own"
_OSCILLATORS = "the oscillators are now sampled too; the windings are reused"
# These files are accepted, but some of their work is done again.
REDONE = {
    **dict.fromkeys(("mean_nonlinearity", "capacity", "capacity_flow", "harmonics"), _NOISE),
    **dict.fromkeys(("grade_profile", "grade_energies", "study", "nnft-learner"), _NOISE),
    **dict.fromkeys(("check_duality", "nnft-field-duality"), _OSCILLATORS),
}
# These files are reused in full, and the job has since gained further work.
EXTENDED = {"survey", "report.make-survey"}
# These derive tables from their inputs, or amplify rounding, so their files suit one processor.
ROUNDED = {
    *("measure-scalar", "scan_widths", "scan_weights", "scan_flows", "symmetries", "compare"),
    *("measure_posterior_mean", "coarse_grain", "report.make", "leading_response", "XY.run"),
    *("on_grid", "locate_transition", "veneziano", "four_gluons", "virasoro_shapiro", "kz_block"),
    *("critical_dimension", "nnft-learner", "nnft-field-scalar", "nnft-field-oscillator"),
    *("nnft-field-transition", "nnft-field-boson", "nnft-field-wzw", "nnft-field-string"),
}

# These depend on the compiler's rounding too. Their files were written as with --quick-compile.
COMPILED = {"scan_widths", "scan_weights", "scan_flows", "XY.run", "nnft-learner"}


def outline(path):
    """What a checkpoint knows its job by, and the names of the sections of work that it holds."""
    with np.load(path) as archive:
        content = dict(json.loads(archive["document"].tobytes())["content"]["dict"])
    return {
        "job": content["job"],
        "arguments": dict(content["arguments"]["dict"]),
        "sections": {
            name: sorted(str(key) for key, _ in state["dict"])
            for name, state in content["sections"]["dict"]
        },
    }


def file_of(name, suffix):
    folder = FOLDER / ROUNDING if name in ROUNDED else FOLDER
    return folder / JOBS[name].folder / f"{name}{suffix}"


def _keep(name, path):
    file_of(name, "").parent.mkdir(parents=True, exist_ok=True)
    small = path.stat().st_size < 100 * LARGEST_FILE
    if small and len(packed := lzma.compress(path.read_bytes())) <= LARGEST_FILE:
        file_of(name, ".ckpt.xz").write_bytes(packed)
    else:
        file_of(name, ".json").write_text(json.dumps(outline(path)) + "\n")


if __name__ == "__main__":
    for name, each in JOBS.items():
        if not (file_of(name, ".ckpt.xz").exists() or file_of(name, ".json").exists()):
            with tempfile.TemporaryDirectory() as folder:
                each.call(**each.first, checkpoint=Path(folder, "run.ckpt"))
                _keep(name, Path(folder, "run.ckpt"))
