"""The models, data, initialisations and training of `models_training.py`."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

MATRICES = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


class Entry(NamedTuple):
    make: Callable[[], nn.Module]
    optimizer: str = "sgd"
    rate: float = 1e-3
    steps: int = 400


@cache
def digits() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """1,297 training and 500 test images of 8 × 8 pixels, centred, with unit variance overall."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order] - x[order[:1297]].mean(0), torch.tensor(y[order])
    x = torch.tensor(x / x[:1297].std(), dtype=torch.float32)
    return x[:1297], y[:1297], x[1297:], y[1297:]


def mlp(depth: int, width: int, activation: type, norm: type | None = None) -> nn.Module:
    layers: list[nn.Module] = []
    for layer in range(depth):
        layers += [nn.Linear(width if layer else 64, width), *([norm(width)] if norm else [])]
        layers.append(activation())
    return nn.Sequential(*layers, nn.Linear(width, 10))


def conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def on_images(channels: int, *layers: nn.Module) -> nn.Module:
    head = nn.Flatten(), nn.Linear(64 * channels, 10)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers, *head)


def cnn(depth: int, channels: int, activation: type) -> nn.Module:
    pairs = ((conv(channels if i else 1, channels), activation()) for i in range(depth))
    return on_images(channels, *(layer for pair in pairs for layer in pair))


class Residual(nn.Module):
    def __init__(self, *branch: nn.Module, after: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.after = nn.Sequential(*branch), after or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.after(x + self.branch(x))


def resnet(blocks: int, channels: int, normalised: bool) -> nn.Module:
    def layer() -> list[nn.Module]:
        return [conv(channels, channels), *([nn.BatchNorm2d(channels)] if normalised else [])]

    body = (Residual(*layer(), nn.ReLU(), *layer(), after=nn.ReLU()) for _ in range(blocks))
    return on_images(channels, conv(1, channels), nn.ReLU(), *body)


def residual_mlp(blocks: int, width: int, normalised: bool) -> nn.Module:
    def norm() -> nn.Module:
        return nn.LayerNorm(width) if normalised else nn.Identity()

    body = (
        Residual(norm(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        for _ in range(blocks)
    )
    return nn.Sequential(nn.Linear(64, width), *body, norm(), nn.Linear(width, 10))


class UNet(nn.Module):
    """One level of a U-Net, around the levels below it."""

    def __init__(self, inputs: int, channels: int, levels: int, convs: int) -> None:
        super().__init__()

        def stage(inputs: int) -> nn.Module:
            pairs = ((conv(channels if i else inputs, channels), nn.ReLU()) for i in range(convs))
            return nn.Sequential(*(layer for pair in pairs for layer in pair))

        self.down, self.below = stage(inputs), None
        if levels > 1:
            inner = UNet(channels, 2 * channels, levels - 1, convs)
            up = nn.ConvTranspose2d(2 * channels, channels, 2, stride=2)
            self.below, self.up = nn.Sequential(nn.MaxPool2d(2), inner, up), stage(2 * channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x if self.below is None else self.up(torch.cat([x, self.below(x)], 1))


def unet(channels: int, levels: int, convs: int) -> nn.Module:
    return on_images(channels, UNet(1, channels, levels, convs))


class Transformer(nn.Module):
    """Each row of the image is a token."""

    def __init__(self, blocks: int, width: int, norm_first: bool) -> None:
        super().__init__()
        self.embed, self.position = nn.Linear(8, width), nn.Parameter(torch.randn(8, width) / 2)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 2, 2 * width, 0.0, batch_first=True, norm_first=norm_first
                )
                for _ in range(blocks)
            )
        )
        self.norm = nn.LayerNorm(width) if norm_first else nn.Identity()
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x.unflatten(1, (8, 8))) + self.position
        return self.head(self.norm(self.blocks(tokens)).mean(1))


class Recurrent(nn.Module):
    """Reads a few pixels in each step, and classifies from the last state."""

    def __init__(self, steps: int, width: int, nonlinearity: str) -> None:
        super().__init__()
        self.rnn = nn.RNN(64 // steps, width, nonlinearity=nonlinearity, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x.unflatten(1, (-1, self.rnn.input_size)))[0][:, -1])


BENCHMARK = {
    "tanh MLP, 50 layers": Entry(lambda: mlp(50, 128, nn.Tanh)),
    "ReLU MLP, 50 layers": Entry(lambda: mlp(50, 128, nn.ReLU)),
    "GELU MLP, 50 layers": Entry(lambda: mlp(50, 128, nn.GELU)),
    "batch-norm MLP, 40 layers": Entry(lambda: mlp(40, 64, nn.ReLU, nn.BatchNorm1d), steps=300),
    "ReLU CNN, 24 layers": Entry(lambda: cnn(24, 8, nn.ReLU), steps=300),
    "ResNet, batch norm, 8 blocks": Entry(lambda: resnet(8, 8, True), steps=200),
    "ResNet, no norm, 16 blocks": Entry(lambda: resnet(16, 8, False), steps=200),
    "residual MLP, no norm, 32 blocks": Entry(lambda: residual_mlp(32, 64, False), steps=200),
    "U-Net, 3 levels": Entry(lambda: unet(8, 3, 3), steps=200),
    "pre-LN transformer, 12 blocks": Entry(lambda: Transformer(12, 32, True), "adam", 1e-3, 150),
    "post-LN transformer, 16 blocks": Entry(lambda: Transformer(16, 32, False), "adam", 1e-3, 150),
    "tanh RNN, 32 steps": Entry(lambda: Recurrent(32, 64, "tanh"), "adam", 1e-3, 400),
}

# The thresholds and the details of the repairs were chosen on these alone.
CALIBRATION = {
    "tanh MLP, 24 layers": Entry(lambda: mlp(24, 64, nn.Tanh)),
    "ReLU MLP, 12 layers": Entry(lambda: mlp(12, 64, nn.ReLU)),
    "ReLU MLP, 32 layers": Entry(lambda: mlp(32, 64, nn.ReLU)),
    "SiLU MLP, 20 layers": Entry(lambda: mlp(20, 64, nn.SiLU)),
    "ELU MLP, 36 layers": Entry(lambda: mlp(36, 48, nn.ELU)),
    "batch-norm MLP, 16 layers": Entry(lambda: mlp(16, 48, nn.ReLU, nn.BatchNorm1d), steps=300),
    "layer-norm MLP, 24 layers": Entry(lambda: mlp(24, 48, nn.ReLU, nn.LayerNorm), steps=300),
    "tanh CNN, 12 layers": Entry(lambda: cnn(12, 6, nn.Tanh), steps=300),
    "leaky-ReLU CNN, 14 layers": Entry(lambda: cnn(14, 6, nn.LeakyReLU), steps=300),
    "ResNet, no norm, 6 blocks": Entry(lambda: resnet(6, 6, False), steps=200),
    "residual MLP, no norm, 12 blocks": Entry(lambda: residual_mlp(12, 48, False), steps=200),
    "residual MLP, pre-LN, 20 blocks": Entry(lambda: residual_mlp(20, 32, True), steps=200),
    "U-Net, 2 levels": Entry(lambda: unet(6, 2, 2), steps=200),
    "post-LN transformer, 10 blocks": Entry(lambda: Transformer(10, 16, False), "adam", 1e-3, 150),
    "ReLU RNN, 16 steps": Entry(lambda: Recurrent(16, 48, "relu"), "adam", 1e-3, 400),
}


def redrawn(model: nn.Module, draw: Callable[[Tensor], object]) -> nn.Module:
    """Every weight matrix from `draw`, and every bias zero."""
    for name, parameter in model.named_parameters():
        if "bias" in name:
            nn.init.zeros_(parameter)
        elif "weight" in name and parameter.ndim > 1:
            draw(parameter)
    return model


@torch.no_grad()
def lsuv(model: nn.Module, x: Tensor) -> nn.Module:
    """Mishkin and Matas: orthogonal weights, then unit output variance, layer by layer.

    The method has no rule for recurrent weights, so those stay orthogonal.
    """
    redrawn(model, nn.init.orthogonal_)
    state = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def normalise(module: nn.Module, inputs: tuple, output: Tensor) -> object:
        attention = isinstance(module, nn.MultiheadAttention)
        spread = (output[0] if attention else output).std()
        (module.out_proj if attention else module).weight.div_(spread)
        return (output[0] / spread, None) if attention else output / spread

    kinds = (*MATRICES, nn.MultiheadAttention)
    hooks = [m.register_forward_hook(normalise) for m in model.modules() if isinstance(m, kinds)]
    model(x)
    for hook in hooks:
        hook.remove()
    model.load_state_dict(state, strict=False)
    return model


def initialised(entry: Entry, initialisation: str, seed: int) -> nn.Module:
    """A model with one of the baselines. "gain 1.2" is normal with 1.2/√fan_in."""
    torch.manual_seed(seed)
    model = entry.make()
    if initialisation == "Xavier":
        return redrawn(model, nn.init.xavier_uniform_)
    if initialisation == "Kaiming":
        return redrawn(model, nn.init.kaiming_normal_)
    if initialisation == "LSUV":
        return lsuv(model, digits()[0][:128])
    if initialisation.startswith("gain"):
        gain = float(initialisation.split()[1])
        return redrawn(model, lambda w: nn.init.normal_(w, std=gain / math.sqrt(w[0].numel())))
    return model


def accuracy(model: nn.Module, entry: Entry, seed: int) -> float:
    """Test accuracy in percent, after training in batches of 32. A diverged run stops early."""
    x, y, test_x, test_y = digits()
    if entry.optimizer == "adam":
        optimizer = torch.optim.Adam(model.parameters(), entry.rate, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), entry.rate, momentum=0.9, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for rows in torch.randint(len(x), (entry.steps, 32), generator=generator):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
        if not loss.isfinite():
            break
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return 100 * (model.eval()(test_x).argmax(1) == test_y).double().mean().item()
