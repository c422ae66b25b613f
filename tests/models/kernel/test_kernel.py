"""`models.kernel`: modes, choices of outputs, budgets, refusals and JAX models."""

import copy
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

from nnft import kernels, models, sampling
from nnft.errors import InputError, NumericalError, TooLargeError
from nnft.models._kernel.torch_models import features
from nnft.models._kernel.torch_models import kernel as torch_kernel

from .autograd import assert_close, assert_exact, expected
from .test_torch_layers import BATCHED, Net, built

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).double()


def mlp(*middle, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 9), *middle, nn.Tanh(), nn.Linear(9, outputs)).double()


@pytest.fixture
def plans(monkeypatch):
    made, plan_for = [], torch_kernel.plan_for
    monkeypatch.setattr(torch_kernel, "plan_for", lambda *a: made.append(plan_for(*a)) or made[-1])
    return made


@pytest.mark.parametrize("blocks", [False, True])
def test_the_scale_is_that_of_kernels_empirical(blocks):
    model = mlp()
    params = [p.detach().numpy() for p in model.parameters()]

    def apply(p, x):
        return jax.numpy.tanh(x @ p[0].T + p[1]) @ p[2].T + p[3]

    wanted = kernels.empirical(apply, params, X.numpy(), X[:2].numpy(), blocks=blocks)
    assert_close(models.kernel(model, X.numpy(), X[:2].tolist(), blocks=blocks), wanted)


def test_batch_norm_in_training_is_exact_and_nothing_changes():
    model = mlp(nn.BatchNorm1d(9), nn.Dropout().eval())
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        found = models.kernel(model, X, X[2:])
    assert_close(found, expected(model, X, X[2:], coupled=True))
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())
    assert [module.training for module in model] == [True, True, False, True, True]
    assert model[0].weight.grad.eq(1).all() and model[0].bias.grad is None
    assert_close(models.kernel(model, X, mode="eval"), expected(copy.deepcopy(model).eval(), X))


COUPLINGS = {
    "mean": lambda h: h - h.mean(0),
    "weak mean": lambda h: h - 1e-4 * h.mean(0),
    "detached": lambda h: h - h.mean(0).detach(),
    "only in the gradient": lambda h: h + h.mean(0) - h.mean(0).detach(),
    "size": lambda h: h / len(h),
    "later rows": lambda h: h.flip(0).cumsum(0).flip(0),
    "earlier rows": lambda h: h.cumsum(0),
    "large batches": lambda h: h - h.mean(0) if len(h) > 4 else h,
    "one size": lambda h: h.view(6, 9),
    "squeezed": lambda h: h.squeeze(),
}


@pytest.mark.parametrize("name", COUPLINGS)
def test_other_couplings_of_rows(name):
    model = mlp(Net(lambda _, h: COUPLINGS[name](h)))
    assert_close(models.kernel(model, X), expected(model, X, coupled=True))


def test_an_argument_that_all_inputs_share(monkeypatch):
    class Shifted(nn.Linear):
        def forward(self, x, shift):
            return super().forward(x + shift.sum(0)).tanh()

    monkeypatch.delattr(features, "alone")
    model, shift = Shifted(4, 2).double(), X[:3]  # as long as the trial batch
    wanted = expected(model, X, call=lambda model, x: model(x, shift))
    assert_close(models.kernel(model, (X, shift)), wanted)


def test_a_zero_readout_hides_no_coupling():
    model = mlp(Net(lambda _, h: h - h.mean(0)))
    nn.init.zeros_(model[-1].weight)
    assert_close(models.kernel(model, X), expected(model, X, coupled=True))


def test_dropout_needs_a_mode():
    model = mlp(nn.Dropout())
    with pytest.raises(InputError, match="mode='eval'"):
        models.kernel(model, X)
    found = models.kernel(model, X, mode="train", seed=3, memory="40kB")
    torch.manual_seed(3)
    assert_close(found, expected(model, X, coupled=True))


def test_spectral_norm_in_training_is_one_function():
    model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(9, 9)))
    model[1].parametrizations.weight.original.data += torch.randn(9, 9)
    assert_exact(model, X)


def test_a_table_that_renormalises_itself_is_left_alone():
    torch.manual_seed(0)
    model, x = nn.Embedding(9, 3, max_norm=0.5).double(), torch.arange(5)
    before = model.weight.clone()
    assert_exact(model, x)
    assert torch.equal(before, model.weight)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03), ("half", 5e-3)]
)
def test_the_models_own_precision(dtype, tolerance):
    model, x = mlp(nn.LayerNorm(9)).to(getattr(torch, dtype)), 300 * X.round()
    found = models.kernel(model, x)
    assert found.ntk.dtype == found.nngp.dtype == np.float32
    assert_close(found, expected(model.double(), x), tolerance)


@pytest.mark.parametrize("blocks", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["tied table", "experts"])
def test_a_small_budget_changes_nothing(name, blocks, plans):
    model, x = built(*BATCHED[name])
    for memory in range(4000, 100_000, 4000):
        try:
            assert_exact(model, x, memory=memory, blocks=blocks)
        except TooLargeError:
            continue
        assert_exact(model, x[:3], x, memory=memory + 3000, blocks=blocks)
        break
    assert plans[0].inputs < 7


def test_outputs_are_tiled_too(plans):
    assert_exact(mlp(outputs=40), X, memory="30kB")
    assert_exact(mlp(outputs=12), X[:2], memory="18kB", blocks=True)
    assert plans[0].outputs < 40 and plans[1].outputs < 12


def test_many_inputs_go_through_in_chunks(monkeypatch, tmp_path):
    monkeypatch.delattr(features, "alone")
    model, x = mlp(outputs=1).float(), torch.randn(150, 4)
    with ThreadPoolExecutor(2) as pool, sampling.using(pool):
        found = models.kernel(model, x, kind="ntk", out=tmp_path / "ntk.npy")
    assert found.nngp is None
    assert_close(
        [found.ntk, np.load(tmp_path / "ntk.npy").squeeze()], 2 * expected(model, x)[1:], 1e-5
    )


@pytest.mark.parametrize("after", [lambda z: z, lambda z: z.log_softmax(-1), lambda z: z.flip(-1)])
def test_chosen_outputs_of_a_large_readout(after):
    model = nn.Sequential(mlp(outputs=8000), Net(lambda _, z: after(z)))
    wanted = expected(model, X[:3], call=lambda m, x: m(x)[:, [5, -1]])
    assert_close(models.kernel(model, X[:3], outputs=[5, -1]), wanted)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2)

    def forward(self, ids, attention_mask):
        return (self.table(ids) * attention_mask[..., None]).cumsum(1).sin()


@pytest.mark.parametrize("position", [0, -1, -2, "mean"])
def test_positions_leave_out_padding(position):
    torch.manual_seed(0)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]])
    model, x = Summing().double(), {"ids": torch.randint(9, (3, 4)), "attention_mask": mask}

    def call(model, x):
        real = model(**x)[:, x["attention_mask"][0] == 1]
        return real.mean(1) if position == "mean" else real[:, position]

    assert_close(models.kernel(model, x, position=position), expected(model, x, call=call))


def test_the_nngp_needs_no_gradients():
    model = mlp(outputs=30_000).requires_grad_(False)
    found, f = models.kernel(model, X, kind="nngp"), model(X).numpy()
    assert found.ntk is None
    np.testing.assert_allclose(found.nngp, f @ f.T / 30_000)


@pytest.mark.parametrize(
    ("make", "keywords", "error", "message"),
    [
        (lambda: mlp(outputs=30_000), {}, TooLargeError, "30,000 outputs"),
        (mlp, {"max_operations": 1e3}, TooLargeError, "18 backward passes"),
        (mlp, {"memory": 100}, TooLargeError, "memory budget"),
        (lambda: mlp().requires_grad_(False), {}, InputError, "Unfreeze"),
        (lambda: mlp(Net(lambda _, h: h / 0 * 0)), {}, NumericalError, "not finite"),
        (lambda: mlp(Net(lambda _, h: h.sum(0))), {}, InputError, "a row for each"),
        (lambda: nn.Linear(4, 2, dtype=torch.complex64), {}, InputError, "complex"),
        (mlp, {"x2": X[:, :3]}, InputError, r"failed on a batch of shape \(6, 3\)"),
        (mlp, {"x2": X[:, None].expand(6, 2, 4)}, InputError, "3 outputs at some inputs and 6"),
        (mlp, {"outputs": [3]}, InputError, "beyond the 3"),
        (mlp, {"outputs": [0.5]}, InputError, "whole numbers"),
        (mlp, {"position": -1}, InputError, "tokens, units"),
        (mlp, {"kind": "all"}, InputError, "kind"),
    ],
)
def test_refusals(make, keywords, error, message):
    with pytest.raises(error, match=message):
        models.kernel(make(), X, **keywords)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dropout(0.5, deterministic=not train)(linen.Dense(3)(x))


LINEAR = {
    "equinox": lambda: eqx.nn.Linear(4, 3, key=jax.random.key(0)),
    "linen": Linen,
    "nnx": lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0)),
}


@pytest.mark.parametrize("name", LINEAR)
def test_jax_models(name):
    x = X.numpy()
    found = models.kernel(LINEAR[name](), x, x[:2], outputs=[0, 2])
    assert found.ntk.dtype == np.float32
    np.testing.assert_allclose(found.ntk, x @ x[:2].T + 1, atol=1e-5)


def test_a_jax_model_of_padded_tokens():
    class Lookup(linen.Module):
        @linen.compact
        def __call__(self, ids, attention_mask):
            return linen.Embed(32000, 512)(ids)

    ids, mask = (
        np.array([[4, 7, 0], [1, 2, 7], [4, 0, 0]]),
        np.array([[1, 1, 0], [1] * 3, [1, 0, 0]]),
    )
    model = Lookup(), {"Embed_0": {"embedding": np.zeros((32000, 512), np.float32)}}
    batch = {"ids": ids, "attention_mask": mask}
    found = models.kernel(model, batch, outputs=range(10), position=-1, memory="50MB")
    np.testing.assert_allclose(found.ntk, [[1, 1, 0], [1, 1, 0], [0, 0, 1]])
