"""`models.kernel` against plain autograd, for the many ways in which a parameter can be used."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from nnft import models
from nnft.models._kernel.torch_models import features, gram

from .autograd import assert_close, assert_exact, expected


class Net(nn.Module):
    """`function(self, x)`, with these modules, and parameters of these shapes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_shape = isinstance(part, tuple)
            setattr(self, name, nn.Parameter(torch.randn(part)) if is_shape else part)

    def forward(self, x):
        return self.function(self, x)


def headed(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(2))


def tokens(*shape):
    return torch.randint(30, (7, *shape))


def frozen(module):
    return module.requires_grad_(False)


def packed(m, x):
    lengths = 1 + (x[:, :, 0] > 0).sum(1).clamp(max=3)
    sequence = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return m.lstm(sequence)[1][0][-1]


def routed(m, x):
    h, out = x.flatten(0, 1), x.new_zeros(len(x) * x.shape[1], 2)
    gate, choice = m.router(h).softmax(-1).max(-1)
    for n, expert in enumerate(m.experts):
        if len(chosen := (choice == n).nonzero()[:, 0]):
            out = out.index_add(0, chosen, gate[chosen, None] * expert(h[chosen]))
    return out.unflatten(0, x.shape[:2]).sum(1)


def with_class_token(m, x):
    h = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.positions
    return m.block(h)[:, 0, :2] * m.scale


def tied(m, x):
    h = m.table(x) + m.positions(torch.arange(x.shape[1]))
    return F.linear(h.tanh().cumsum(1), m.table.weight)[:, -1, :3]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w**3

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * w**3, (3 * g * x * w**2).sum(0)


def block(**keywords):
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, **keywords)


L, VECTORS, SEQUENCES, IMAGES = nn.Linear, (8,), (4, 8), (4, 5, 6)
BATCHED = {
    "in place": (lambda: headed(nn.ReLU(True), L(8, 40), nn.ReLU(True), L(40, 40)), VECTORS),
    "in place on a view": (lambda: headed(L(8, 40), nn.SiLU(True), L(40, 40)), SEQUENCES),
    "called twice": (lambda: Net(lambda m, x: m.a(m.a(x).tanh())[:, :2], a=L(8, 8)), VECTORS),
    "tied transposed": (
        lambda: Net(lambda m, x: ((x @ m.w).tanh() @ m.w.t())[:, :3], w=(8, 30)),
        VECTORS,
    ),
    "on the left": (lambda: Net(lambda m, x: (m.w @ x.T).T.tanh()[:, :2], w=(20, 8)), VECTORS),
    "reshaped": (lambda: Net(lambda m, x: x @ m.w.view(2, 8).t(), w=(4, 4)), VECTORS),
    "frozen": (lambda: headed(frozen(L(8, 9)), nn.Tanh(), L(9, 9), frozen(L(9, 9))), VECTORS),
    "unused": (lambda: Net(lambda m, x: m.a(x)[:, 0], a=L(8, 2), b=L(3, 3)), VECTORS),
    "outputs with positions": (lambda: nn.Sequential(L(8, 9), nn.GELU(), L(9, 2)), SEQUENCES),
    "convolution": (lambda: headed(nn.Conv2d(4, 30, (3, 2), (2, 1), (1, 2), (1, 2))), IMAGES),
    "same padding": (lambda: headed(nn.Conv1d(4, 6, 4, padding="same")), SEQUENCES),
    "circular": (lambda: headed(nn.Conv2d(4, 3, 3, 1, 1, padding_mode="circular")), IMAGES),
    "volume": (lambda: headed(nn.Conv3d(2, 3, 2, padding=1)), (2, 3, 2, 3)),
    "grouped": (
        lambda: headed(nn.Conv2d(4, 6, 3, groups=2), nn.Conv2d(6, 12, 2, groups=6)),
        IMAGES,
    ),
    "transposed": (
        lambda: headed(
            nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.ConvTranspose2d(6, 2, 2, 1, 0, 1, 2, True, 2)
        ),
        IMAGES,
    ),
    "norms": (
        lambda: headed(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm((5, 6)), nn.RMSNorm(6)),
        IMAGES,
    ),
    "instance norm": (lambda: headed(nn.Conv2d(4, 3, 1), nn.InstanceNorm2d(3)), IMAGES),
    "weight norm": (lambda: headed(parametrizations.weight_norm(nn.Conv1d(4, 5, 3))), SEQUENCES),
    "spectral norm": (lambda: headed(parametrizations.spectral_norm(L(8, 5))), VECTORS),
    "low rank": (lambda: Net(lambda m, x: x @ (m.a @ m.b), a=(8, 2), b=(2, 3)), VECTORS),
    "temperature": (
        lambda: Net(
            lambda m, x: torch.sub(m.a(x) * m.t.exp(), m.b, alpha=2), a=L(8, 2), t=(), b=(2,)
        ),
        VECTORS,
    ),
    "class token": (
        lambda: Net(
            with_class_token,
            token=(1, 1, 8),
            positions=(1, 5, 8),
            scale=(2,),
            block=block(batch_first=True),
        ),
        SEQUENCES,
    ),
    "time first": (
        lambda: Net(lambda m, x: m.block(x.transpose(0, 1))[-1, :, :2], block=block()),
        (7, 8),
    ),
    "cross attention": (
        lambda: Net(
            lambda m, x: m.a(x[:, :1], x, x)[0][:, 0, :2],
            a=nn.MultiheadAttention(8, 2, add_bias_kv=True, batch_first=True),
        ),
        SEQUENCES,
    ),
    "lstm": (
        lambda: Net(
            lambda m, x: m.a(x)[0][:, -1], a=nn.LSTM(8, 5, 2, True, True, 0, True, proj_size=1)
        ),
        SEQUENCES,
    ),
    "gru": (lambda: Net(lambda m, x: m.a(x)[1][0], a=nn.GRU(8, 2, batch_first=True)), SEQUENCES),
    "packed": (lambda: Net(packed, lstm=nn.LSTM(8, 3)), SEQUENCES),
    "experts": (
        lambda: Net(routed, router=L(8, 5), experts=nn.ModuleList(L(8, 2) for _ in range(5))),
        (2, 8),
    ),
    "checkpointed": (
        lambda: Net(
            lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False), a=L(8, 8), b=headed(L(8, 8))
        ),
        VECTORS,
    ),
    "padding index": (lambda: headed(nn.Embedding(30, 4, padding_idx=0)), lambda: tokens(5) // 9),
    "sparse table": (lambda: headed(nn.Embedding(30, 4, sparse=True)), lambda: tokens(3)),
    "indexed": (lambda: Net(lambda m, x: m.w[x - 9].sin().sum(1), w=(30, 2)), lambda: tokens(3)),
    "tied table": (
        lambda: Net(tied, table=nn.Embedding(30, 16), positions=nn.Embedding(20, 16)),
        lambda: tokens(2),
    ),
}
ONE_BY_ONE = {
    "prelu": (lambda: headed(L(8, 20), nn.PReLU(20)), VECTORS),
    "bilinear": (
        lambda: Net(lambda m, x: m.b(m.a(x), x), a=L(8, 9), b=nn.Bilinear(9, 8, 2)),
        VECTORS,
    ),
    "einsum": (
        lambda: Net(lambda m, x: torch.einsum("btd,tdk->bk", m.a(x), m.w), a=L(8, 8), w=(4, 8, 2)),
        SEQUENCES,
    ),
    "own backward": (lambda: Net(lambda m, x: Cube.apply(m.a(x), m.w), a=L(8, 2), w=(2,)), VECTORS),
    "tied, half by rule": (
        lambda: Net(lambda m, x: m.a(x) + torch.cdist(x, m.a.weight), a=L(8, 2)),
        VECTORS,
    ),
    "bag": (lambda: headed(nn.EmbeddingBag(30, 4)), lambda: tokens(3)),
}


def built(make, inputs):
    torch.manual_seed(0)
    model = make().double()
    x = inputs() if callable(inputs) else torch.randn(7, *inputs).double()
    model(x.clone())
    for parameter in model.parameters():  # no gain stays at 1, and no bias at 0
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval(), x


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", BATCHED)
def test_one_backward_pass_serves_all_inputs(name, monkeypatch):
    monkeypatch.delattr(features, "alone")
    assert_exact(*built(*BATCHED[name]))


@pytest.mark.parametrize("name", ONE_BY_ONE)
def test_parameters_without_a_rule(name):
    assert_exact(*built(*ONE_BY_ONE[name]))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.slow
@pytest.mark.parametrize("name", BATCHED)
def test_blocks_between_a_batch_and_one_input(name):
    model, x = built(*BATCHED[name])
    assert_exact(model, x[:3], x[6:], blocks=True)


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("avoided", ["_factored_cost", "_multiplied_cost"])
@pytest.mark.parametrize("name", ["tied table", "tied transposed", "convolution", "indexed"])
def test_both_contractions_agree(name, avoided, blocks, monkeypatch):
    monkeypatch.setattr(gram, avoided, lambda *_: 1e30 if "multi" in avoided else float("inf"))
    monkeypatch.setattr(gram, "_LEAST_STRIP", 2)
    assert_exact(*built(*BATCHED[name]), blocks=blocks, max_operations=1e40)


@pytest.mark.parametrize(
    "coupling", [lambda h: h - h.mean(0), lambda h: h / h.abs().max().clamp(min=5)]
)
def test_a_coupling_that_the_first_inputs_do_not_show(coupling):
    torch.manual_seed(0)
    parts = {"first": nn.Linear(4, 5), "last": nn.Linear(5, 1)}
    model = Net(lambda m, x: m.last(coupling(m.first(x)).tanh() + 1), **parts).double()
    x = torch.randn(12, 4).double()
    x[:3], x[7] = x[0].clone(), 30 * x[7]
    assert_close(models.kernel(model, x), expected(model, x, coupled=True))


def test_an_expert_that_gets_no_rows():
    def sometimes(m, x):
        chosen = (x[:, 0] > 1).nonzero()[:, 0]
        return m.always(x).index_add(0, chosen, m.expert(x[chosen]))

    model = Net(sometimes, always=nn.Linear(4, 1), expert=nn.Linear(4, 1)).double()
    for x in torch.zeros(4, 4), torch.tensor([0.0, 0, 0, 2]).outer(torch.ones(4)):
        assert_close(models.kernel(model, x.double()), expected(model, x.double()))
