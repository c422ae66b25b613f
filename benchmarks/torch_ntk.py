"""`models.kernel` beside the two `torch.func` recipes for an NTK: `python benchmarks/torch_ntk.py`.

All three give the mean over 10 outputs on 64 inputs, in float32. A recipe takes minutes, so it is
timed on a part, at each of a few chunk sizes, and the best time is scaled up to the whole. Both
recipes are credited with the kernel's symmetry, and neither forms products of unequal outputs.

With `--cpu-time` it counts the CPU seconds of one thread, for a machine that is busy.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.func import functional_call, grad, jacrev, jvp, vjp, vmap

from nnft import models

INPUTS, OUTPUTS = 64, 10
PEER_MEMORY = 4e9
"""For the Jacobians that are held: the default budget of `models.kernel`."""
clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
Parameters = dict[str, Tensor]


class Case(NamedTuple):
    name: str
    model: torch.nn.Module
    x: Tensor
    keywords: dict[str, object]
    """For `models.kernel`."""
    function: Callable[[Parameters, Tensor], Tensor]
    """The same outputs, for the recipes."""


def resnet() -> Case:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=OUTPUTS
    )
    model = transformers.ResNetForImageClassification(config).eval()

    def function(parameters: Parameters, x: Tensor) -> Tensor:
        return functional_call(model, parameters, x).logits

    return Case("ResNet-18, 32 × 32 images", model, torch.randn(INPUTS, 3, 32, 32), {}, function)


def gpt2(vocabulary: int) -> Case:
    sizes = {"vocab_size": vocabulary, "n_positions": 128, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    config._attn_implementation = "eager"  # the fused kernel has no forward mode
    model = transformers.GPT2LMHeadModel(config).eval()

    def function(parameters: Parameters, x: Tensor) -> Tensor:
        """Only the 10 logits that are wanted, as `models.kernel` does by itself."""
        body = {name.removeprefix("transformer."): p for name, p in parameters.items()}
        hidden = functional_call(model.transformer, body, x).last_hidden_state
        return hidden[:, -1] @ body["wte.weight"][:OUTPUTS].T

    name = f"GPT-2, 4 × 256, 32 tokens of {vocabulary:,}"
    keywords = {"outputs": range(OUTPUTS), "position": -1}
    return Case(name, model, torch.randint(vocabulary, (INPUTS, 32)), keywords, function)


def timed(job: Callable[..., object], *arguments: object) -> tuple[float, object]:
    start = clock()
    result = job(*arguments)
    return clock() - start, result


def jacobian_contraction(case: Case, parameters: Parameters) -> tuple[float, np.ndarray]:
    """The seconds for the whole kernel, and its first entries.

    One output at a time, the gradients of all inputs fit the budget, so none is made twice.
    """
    assert 4 * INPUTS * sum(p.numel() for p in parameters.values()) < 1.1 * PEER_MEMORY

    def single(parameters: Parameters, x: Tensor) -> Tensor:
        return case.function(parameters, x[None])[0]

    def one_output(x: Tensor) -> Parameters:
        return vmap(grad(lambda p, x: single(p, x)[0]), (None, 0))(parameters, x)

    def contracted(jacobian: Parameters) -> Tensor:
        return sum(part.flatten(1) @ part.flatten(1).T for part in jacobian.values())

    all_outputs = vmap(jacrev(single), (None, 0))
    one_output(case.x[:1])
    forming = [timed(one_output, case.x[:n])[0] / n for n in (4, 16)]
    forming.append(timed(all_outputs, parameters, case.x[:1])[0] / OUTPUTS)
    seconds, jacobian = timed(all_outputs, parameters, case.x[:4])
    forming.append(seconds / (4 * OUTPUTS))
    # In pieces: one float32 sum over millions of parameters keeps only four digits.
    pieces = (piece for part in jacobian.values() for piece in part.flatten(1).split(2**16, 1))
    corner = sum((piece @ piece.T).double() for piece in pieces).numpy() / OUTPUTS
    del jacobian
    seconds, jacobian = timed(one_output, case.x)
    forming.append(seconds / INPUTS)
    contracting = min(timed(contracted, jacobian)[0] for _ in range(2))
    return OUTPUTS * (INPUTS * min(forming) + contracting), corner


def vector_products(case: Case, parameters: Parameters) -> tuple[float, np.ndarray]:
    """The seconds for the whole kernel, and its first column.

    Each column takes a backward pass at its input for each output, and pushes that gradient
    forward through all the inputs.
    """

    def column(chunk: int, outputs: int) -> Tensor:
        pull = vjp(lambda p: case.function(p, case.x[:1])[0], parameters)[1]

        def product(direction: Tensor) -> Tensor:
            return jvp(lambda p: case.function(p, case.x), (parameters,), pull(direction))[1]

        found = vmap(product, chunk_size=chunk)(torch.eye(OUTPUTS)[:outputs])
        return torch.einsum("oio->i", found[..., :outputs]) / OUTPUTS

    column(1, 1)
    each = [timed(column, chunk, chunk)[0] / chunk for chunk in (1, 2)]
    seconds, first = timed(column, OUTPUTS, OUTPUTS)
    return min(*each, seconds / OUTPUTS) * OUTPUTS * (INPUTS + 1) / 2, first.numpy()


def compare(case: Case) -> None:
    runs = [timed(lambda: models.kernel(case.model, case.x, **case.keywords)) for _ in range(2)]
    ours, ntk = min(seconds for seconds, _ in runs), runs[0][1].ntk
    parameters = {name: p.detach() for name, p in case.model.named_parameters()}
    contraction, corner = jacobian_contraction(case, parameters)
    products, column = vector_products(case, parameters)
    gap = max(np.abs(ntk[:4, :4] - corner).max(), np.abs(ntk[:, 0] - column).max()) / ntk.max()
    times = f"{ours:.2f} s | {contraction:.1f} s | {products:.1f} s"
    print(f"| {case.name} | {times} | {min(contraction, products) / ours:.1f}× | {gap:.0e} |")


def main() -> None:
    if clock is time.process_time:
        torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "There is a performance drop")
    torch.manual_seed(0)
    print("| NTK of 64 inputs | nnft | Jacobians* | NTK-vector products* | ratio | difference |")
    print("|---|---|---|---|---|---|", flush=True)
    for make in resnet, lambda: gpt2(50257), lambda: gpt2(1000):
        compare(make())
        sys.stdout.flush()
    print("\n* Extrapolated from a part. The difference is relative to the largest entry.")


if __name__ == "__main__":
    main()
