"""Kernels of networks with positions: tiles, slices, masks, graphs and recurrence."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import sparse

import nnft
from nnft import kernels, nn
from nnft.errors import InputError, TooLargeError
from nnft.jobs.devices import on_cpu
from nnft.jobs.hardware import hardware
from nnft.kernels._analytic import tiled
from tests.support import X, assert_within_errors, cases, name

RANDOM = np.random.default_rng(1)
IMAGES, SEQUENCES = RANDOM.normal(size=(5, 6, 5, 2)), RANDOM.normal(size=(3, 3, 2))


def assert_same(found, expected, rtol=1e-11):
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=1e-13)


@pytest.mark.parametrize("case", cases("migration"), ids=name)
def test_the_other_layers_of_neural_tangents(case):
    found = nnft.kernel(nn.from_spec(case["layers"]), case["x1"], case["x2"])
    assert_same(found, [case["nngp"], case["ntk"]], 1e-9)


@pytest.mark.parametrize(
    ("x", "layers"),
    [
        (IMAGES, [
            nn.Conv(4, (3, 2), sigma_b=0.2), "relu", nn.Dropout(0.2),
            nn.Residual(nn.LayerNorm(), nn.Conv(4, padding="circular")), nn.AvgPool((2, 2), 1),
            nn.Conv(4, (2, 3), dilation=(2, 1)), "erf", nn.GlobalAvgPool(),
        ]),
        (nn.Inputs(IMAGES.reshape(5, 30, 2), np.arange(30) < np.c_[26:31]), [
            nn.Conv(4, 5, sigma_b=0.2), "relu", nn.Conv(4, 2), "relu", nn.GlobalAvgPool(),
        ]),
    ],
    ids=["images", "masked sequences"],
)  # fmt: skip
def test_a_small_budget_gives_the_same_kernel(x, layers, x64):
    """The budget takes one pair of inputs at a time, in slices; `net.kernel` takes all at once."""
    net = nn.Sequential(*layers, nn.Dense(1))
    whole = jax.jit(net.kernel)(x)
    assert_same(nnft.kernel(net, x, memory="120kB"), whole)
    assert_same(kernels.diagonal(net, x, memory="120kB").ntk, np.diag(whole.ntk))


def test_pooled_convolutions_fit_a_budget_inside_predict():
    x, net = RANDOM.normal(size=(200, 8, 8, 1)), nn.cnn([4] * 2)
    job = tiled._job(net, x, None, "float64", "100MB")
    options = {"compiler_options": tiled._CPU_OPTIONS if on_cpu() else {}}
    with jax.enable_x64():
        summary, places = job.summarise(True, 0)[1], np.zeros((1, 2), int)
        block = eqx.filter_jit(tiled._block.__wrapped__, **options).lower(
            job.limit, summary, summary, places, places[0, 0], ("ntk",)
        )
        needed = block.compile().compiled.memory_analysis().temp_size_in_bytes
    assert job.blocks.workers * needed < 100e6 < 200**2 * 64**2 * 8
    fitted = kernels.KernelRegressor(net, memory="100MB").fit(x[:20], x[:20].mean((1, 2, 3)))
    assert np.corrcoef(fitted.predict(x), x.mean((1, 2, 3)))[0, 1] > 0.9
    with pytest.raises(TooLargeError, match="One pair of inputs"):
        nnft.kernel(net, x, memory="10kB")


def test_smaller_budgets_never_choose_larger_tiles():
    signal = nn.Signal((1,), 5000, largest=4096, work=40_000)
    budgets, device = [10**n for n in (6, 7, 8, 9, 10)], hardware()
    plans = [tiled._sizes(device, signal, 5000, 10_000, 8, budget) for budget in budgets]
    for sizes in zip(*((tile, blocks.size) for tile, blocks in plans), strict=True):
        assert list(sizes) == sorted(sizes)
        assert sizes[0] < sizes[-1]


def test_kernels_go_to_a_file_whole_or_not_at_all(tmp_path):
    net, path = nn.mlp([8] * 3, "relu", 1.4, 0.1), tmp_path / "K.npy"
    found = nnft.kernel(net, X, kind="ntk", out=path)
    assert found.nngp is None
    assert_same(np.load(path), nnft.kernel(net, X).ntk)
    with pytest.raises(nnft.errors.NumericalError):
        nnft.kernel(net, 1e160 * X, kind="ntk", out=path)
    assert_same(np.load(path), found.ntk)
    with pytest.raises(TooLargeError, match="disk"):
        nnft.kernel(net, np.ones((10**7, 1)), out=path)
    with pytest.raises(InputError, match="cannot be written"):
        nnft.kernel(net, X, out=tmp_path / "missing" / "K.npy")
    assert list(tmp_path.iterdir()) == [path]


def test_padding_changes_nothing():
    net = nn.Sequential(
        nn.Conv(4, 3, sigma_b=0.3), "relu", nn.Attention(4), nn.Recurrent(4, "erf", sigma_b=0.2),
        nn.Conv(4, 2, padding="valid"), "erf", nn.Concat(nn.GlobalAvgPool(), nn.Last()),
        nn.Dense(1),
    )  # fmt: skip
    padded = nn.Inputs.padded([*SEQUENCES, RANDOM.normal(size=(5, 2))])
    padded = padded.with_values(np.where(padded.mask[..., None], padded.x, np.nan))
    assert_same(nnft.kernel(net, padded[:3], SEQUENCES), nnft.kernel(net, SEQUENCES))
    with jax.enable_x64():
        params = jax.jit(net.init, static_argnums=1)(jax.random.key(0), (3, 2))
        apply = jax.jit(net.apply)
        assert_same(apply(params, padded)[:3], apply(params, SEQUENCES))


@pytest.mark.slow
def test_each_graph_travels_with_its_input():
    sizes = [3, 5, 4, 2, 6]
    nodes = [RANDOM.normal(size=(n, 2)) for n in sizes]
    graphs = [np.eye(n) + (RANDOM.uniform(size=(n, n)) < 0.4) for n in sizes]
    net, y = nn.gnn([8] * 2, "erf", 1.2, 0.1), np.array([1.0, -1.0, 0.5])
    dense = nn.Inputs.padded(nodes, graphs)
    ntk = nnft.kernel(net, dense).ntk
    assert_same(
        ntk[2, 2],
        nnft.kernel(nn.gnn([8] * 2, "erf", 1.2, 0.1, graph=graphs[2]), [nodes[2]]).ntk[0, 0],
    )
    edges = [sparse.csr_array(graph) for graph in graphs]
    train, test = nn.Inputs.padded(nodes[:3], edges[:3]), nn.Inputs.padded(nodes[3:], edges[3:])
    fitted = kernels.KernelRegressor(net, ridge=0, memory="40kB").fit(train, y)
    assert_same(fitted.predict(test), ntk[3:, :3] @ np.linalg.solve(ntk[:3, :3], y), 1e-9)
    wide = nn.gnn([512], "erf", 1.2, 0.1)
    assert_within_errors(nnft.measure(wide, dense, 2, 500), nnft.kernel(wide, dense).nngp)


def test_recurrent_weights_are_tied():
    """The recursion of the docs, for a linear cell: ⟨φφ⟩ = K and ⟨φ′φ′⟩ = 1."""
    w, u, b = 0.9**2, 1.2**2, 0.3**2
    nngp = u * np.einsum("itc,jsc->ijts", SEQUENCES, SEQUENCES) / 2 + b
    ntk = nngp.copy()
    for t in 1, 2:
        nngp[..., t, 1:] += w * nngp[..., t - 1, :-1]
        ntk[..., t, 1:] = nngp[..., t, 1:] + w * ntk[..., t - 1, :-1]
    cell = nn.Recurrent(8, "linear", 0.9, 1.2, 0.3)
    assert_same(nnft.kernel(cell, SEQUENCES), [nngp, ntk])
    averaged = nnft.kernel(nn.Sequential(cell, nn.GlobalAvgPool()), SEQUENCES).nngp
    assert_same(averaged, nngp.mean((2, 3)))
    assert not np.allclose(averaged, np.einsum("ijtt->ij", nngp) / 9, rtol=0.1)  # the untied one
    flattened = nnft.kernel(nn.Sequential(cell, nn.Flatten()), SEQUENCES).ntk
    assert_same(flattened, np.einsum("ijtt->ij", ntk) / 3)


def test_layers_act_directly_on_the_input():
    branch = nn.mlp([64], "relu", 1.2, 0.3, outputs=4)
    found = nnft.kernel(nn.Sequential(nn.Residual(branch)), X)
    assert_same(found, np.add(nnft.kernel(branch, X), [X @ X.T / 4, np.zeros((4, 4))]))
    features = X + np.maximum(X, 0)
    found = nnft.kernel(nn.Sequential(nn.Residual("relu"), nn.Dense(1)), X)
    assert_same(found.ntk, features @ features.T / 4)


def test_layer_norm_after_relu_removes_the_mean():
    plain = nnft.kernel(nn.Sequential(nn.Dense(8), "relu"), X).nngp
    std = np.sqrt((X**2).mean(1))
    expected = (plain / np.outer(std, std) - 1 / (2 * np.pi)) / (1 / 2 - 1 / (2 * np.pi))
    assert_same(
        nnft.kernel(nn.Sequential(nn.Dense(8), "relu", nn.LayerNorm()), X).nngp, expected, 1e-10
    )


def test_a_zero_row_has_a_zero_kernel():
    found = nnft.kernel(nn.mlp([64] * 3, "tanh", 1.4, 0.0), np.vstack([X[:3], 0 * X[0]]))
    assert np.abs(np.array(found)[:, 3]).max() < 1e-30
    assert np.all(np.diag(found.ntk)[:3] > 1)


def test_repeated_blocks_compile_once():
    def size(times):
        net = nn.Sequential(nn.Dense(8), nn.repeat(times, *nn.transformer([8]).layers[2:4]))
        return len(str(jax.make_jaxpr(net.kernel)(SEQUENCES)).splitlines())

    assert size(40) < 1.1 * size(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "x"),
    [
        (nn.cnn([32] * 2, readout="flatten"), IMAGES[:2]),
        (nn.resnet([32, 32, 48], kernel=3, norm=True), SEQUENCES),
        (nn.myrtle(5, 48), IMAGES[:2, :4, :4]),
        (nn.rnn([64], "erf"), SEQUENCES),
        (nn.transformer([128], norm="post"), SEQUENCES),
    ],
    ids=["cnn", "resnet", "myrtle", "rnn", "transformer"],
)
def test_ready_made_networks_are_measured_near_their_kernel(net, x):
    nngp = nnft.kernel(net, x, kind="nngp").nngp
    assert_within_errors(nnft.measure(net, x, 2, samples=1000), nngp, slack=0.02 * nngp.max())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Inputs(SEQUENCES, mask=np.ones((3, 2))), "`mask` has shape"),
        (lambda: nn.Inputs(SEQUENCES, graph=np.eye(3)), "one graph for each"),
        (lambda: nnft.kernel(nn.rnn([4]), nn.Inputs(SEQUENCES, np.zeros((3, 3)))), "hides all"),
        (lambda: nnft.kernel(nn.rnn([4]), SEQUENCES, SEQUENCES[:, :2]), "Inputs.padded"),
        (lambda: nn.Conv(4, (3, 3), strides=(1, 1, 1)), "`strides`"),
        (lambda: nn.Conv(4, padding="reflect"), "`padding`"),
        (lambda: nn.myrtle(6), "`depth`"),
        (lambda: nn.PositionalEmbedding(covariance=[[1, 2], [2, 1]]), "semidefinite"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_specs_past_their_limits_are_refused():
    layers = [{"type": "relu"}]
    for _ in range(4):
        layers = [
            {"type": "repeat", "times": 1000, "layers": [{"type": "residual", "layers": layers}]}
        ]
    with pytest.raises(InputError, match="20,001 layers"):
        nn.from_spec(layers)
    layers = [{"type": "relu"}]
    for _ in range(500):
        layers = [{"type": "residual", "layers": layers}]
    with pytest.raises(InputError, match="nested more than"):
        nn.from_spec(layers)
