"""Each layer's share of the coupling u, and the widths that make u least."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import InputError, NoTheoryError
from nnft.jobs.scope import Executor
from nnft.nn._channels.groups import Mode
from nnft.nn._channels.plan import Plan
from nnft.nn._channels.readings import Covariance
from nnft.nn._channels.replicas import USUAL_SIZE, Effort, Question, answer
from nnft.nn._inputs import checked_inputs
from nnft.nn._sequential import as_network
from nnft.sampling import Estimate
from nnft.theory._channels.readout import Output

_NARROWEST = 16
"""No group is narrowed below this, where its next order in 1/width would take over."""


@dataclass(frozen=True, repr=False)
class WidthShares:
    """u = Σ shares, with one for each group of layers that have their channels in common."""

    u: Estimate
    """V/K² at the output, averaged over the inputs at which K is not zero."""
    shares: Estimate
    """Each falls as 1/width of its group."""
    names: list[str]
    layers: list[list[int]]
    """The layers of the network that write to each group, or that hold it in a branch."""
    widths: np.ndarray
    """That of attention is key heads × value size, and changes with the number of heads."""
    parameters: int
    best_widths: np.ndarray
    """Those that give the least u within the budget. The data's and the output's stay."""
    best_u: Estimate
    best_parameters: int

    def __repr__(self) -> str:
        longest = max(map(len, self.names))
        each = zip(self.names, self.widths, self.shares, self.best_widths, strict=True)
        return "\n".join(
            [
                f"{'':{longest}}  {'width':>7}  {'share of u':>14}  {'best width':>10}",
                *(f"{name:{longest}}  {n:>7}  {s!s:>14}  {best:>10}" for name, n, s, best in each),
                f"u = {self.u} with {self.parameters:,} parameters, and {self.best_u} at the best "
                f"widths, with {self.best_parameters:,}",
            ]
        )


@sampling.long_job("memory", "budget")
def width_shares(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    budget: int | None = None,
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> WidthShares:
    """Which layers make a network non-Gaussian, and the widths that would make it least so.

    Args:
        net: Any network.
        x: A few inputs, as an array or as `nn.Inputs`.
        budget: The most parameters for the best widths. By default, as many as `net` has.
        rtol: The relative error wanted for u. By default 1%, or what some seconds of work give.
        samples: How many channels to draw, in place of `rtol`.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file from which the same call continues.

    Examples:
        Each ReLU layer has the share 5/width, so equal layers are best equally wide:

        >>> from nnft import nn, theory
        >>> found = theory.width_shares(nn.mlp([50, 500], "relu"), [[1.0]], rtol=0.03)
        >>> bool(abs(found.shares[0].value - 5 / 50) < 4 * found.shares[0].error)
        True
    """
    net, effort = as_network(net), Effort.checked(rtol, samples, seed, memory)
    output = Output(net, net.checked(checked_inputs("x", x)))
    points, parameters = len(output.inputs), net.parameter_count(output.inputs.shape[1:])
    budget = parameters if budget is None else _checks.integer("budget", budget, 1, 10**18)
    plan = output.plan(Mode(USUAL_SIZE, "influence"))
    if not plan.groups:
        raise NoTheoryError("The network has no hidden layer, so its output is exactly Gaussian.")
    family = np.array([_head_of(plan, group) for group in range(len(plan.groups))])
    heads, picks = np.unique(family), np.arange(points) * (points + 1)

    def shares_of(flat: np.ndarray) -> np.ndarray:
        by_group = flat[points**2 :].reshape(-1, points).sum(1)
        return (heads[:, None] == family) @ by_group / max(np.count_nonzero(flat[picks]), 1)

    question = Question(
        plan=lambda size: output.plan(Mode(size, "influence")),
        reading=lambda plan: Covariance(plan, picks, by_group=True, units=picks[:, None]),
        judged=lambda flat: shares_of(flat).sum().reshape(1, 1),
    )
    shares = sampling.derive(shares_of, answer(question, effort))
    widths = np.array([plan.groups[head].width for head in heads])
    cost = _ParameterCount(plan, family, heads, parameters)
    rigid = np.isin(heads, list(plan.rigid))
    best = _best_widths(shares.value, widths, rigid, cost, budget)
    return WidthShares(
        u=sampling.derive(np.sum, shares),
        shares=shares,
        names=[_name(plan, head) for head in heads],
        layers=[plan.writers[head] for head in heads],
        widths=widths,
        parameters=parameters,
        best_widths=best,
        best_u=sampling.derive(lambda shares: shares @ (widths / best), shares),
        best_parameters=round(cost(np.log(best / widths))),
    )


def _head_of(plan: Plan, group: int) -> int:
    family = plan.groups[group].family
    return group if family is None else _head_of(plan, family)


def _name(plan: Plan, group: int) -> str:
    layers, role = plan.writers[group], plan.groups[group].role
    if len(layers) > 1:
        return f"stream of layers {layers[0]} to {layers[-1]}"
    return f"{role} of layer {layers[0]}"


class _ParameterCount:
    """The number of parameters, as a function of the logarithms of the factors on the widths."""

    def __init__(self, plan: Plan, family: np.ndarray, heads: np.ndarray, now: int) -> None:
        self.counts = np.array([block.number for block in plan.parameters], float)
        self.powers = np.array(
            [(family[list(block.groups), None] == heads).sum(0) for block in plan.parameters]
        )
        self.fixed = now - self.counts.sum()

    def __call__(self, logs: np.ndarray) -> float:
        return float(self.fixed + self.counts @ np.exp(self.powers @ logs))

    def slope(self, logs: np.ndarray) -> np.ndarray:
        return (self.counts * np.exp(self.powers @ logs)) @ self.powers


def _best_widths(
    shares: np.ndarray, widths: np.ndarray, rigid: np.ndarray, cost: _ParameterCount, budget: int
) -> np.ndarray:
    """Minimise Σ share/factor with cost ≤ budget, which is convex in the factors' logarithms."""
    from scipy.optimize import minimize

    least = np.where(rigid, 0, np.log(np.minimum(_NARROWEST / widths, 1)))
    if cost(least) > budget:
        raise InputError(
            f"`budget` is too small: with hidden widths of {_NARROWEST}, the network still has "
            f"{round(cost(least)):,} parameters."
        )
    shares = np.maximum(shares, 1e-9 * np.abs(shares).max() + 1e-300)

    def log_u(logs: np.ndarray) -> tuple[float, np.ndarray]:
        terms = shares * np.exp(-logs)
        return np.log(terms.sum()), -terms / terms.sum()

    within = {
        "type": "ineq",
        "fun": lambda logs: np.log(budget / cost(logs)),
        "jac": lambda logs: -cost.slope(logs) / cost(logs),
    }
    bounds = list(zip(least, np.where(rigid, 0, 40), strict=True))
    options = {"maxiter": 1000, "ftol": 1e-12}
    found = minimize(
        log_u, least, jac=True, method="SLSQP", bounds=bounds, constraints=within, options=options
    )
    return np.floor(widths * np.exp(found.x) + 1e-6).astype(int)
