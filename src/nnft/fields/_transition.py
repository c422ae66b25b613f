"""The Berezinskii–Kosterlitz–Thouless transition, located by finite-size scaling."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnft import _checks, sampling
from nnft.errors import ConvergenceWarning, InputError, NumericalError, PrecisionWarning
from nnft.fields import _arguments as arguments
from nnft.fields._planar import Planar
from nnft.sampling import Estimate

_SPACING = 0.025
_SEARCH_STEPS, _FIT_STEPS = 192, 1024
_MOST_GROWTH = 4


@dataclass(frozen=True, eq=False)
class Transition:
    """Where the helicity modulus flows as it must at the transition."""

    stiffness: Estimate
    """K_c. Its error is statistical: corrections to the scaling form fall with the sizes."""
    sizes: tuple[int, ...]
    couplings: np.ndarray
    """Every K that was run, in order."""
    helicity: Estimate
    """At each coupling and size."""
    flow: Estimate
    """c(K) at each coupling."""
    fitted: np.ndarray
    """Which couplings entered the fit. The others were short runs of the search."""

    @property
    def temperature(self) -> Estimate:
        return 1 / self.stiffness


def flow_invariant(helicity: Estimate, sizes: Sequence[int]) -> Estimate:
    """c = (x₁ − x₂)/ln(L₂/L₁) − x₁x₂, where x = πY − 2 and the last axis holds the two sizes.

    It vanishes on the critical trajectory 1/x = ln L + constant, and is negative below T_c.
    """
    small, large = (math.pi * helicity[..., i] - 2 for i in (0, 1))
    return (small - large) / math.log(sizes[1] / sizes[0]) - small * large


def winding_helicity(stiffness: float) -> float:
    """The helicity of spin waves and windings on a square torus. At K = 2/π it is the jump."""
    stiffness = arguments.number("stiffness", stiffness, 0.02)
    squares = np.arange(-20, 21) ** 2
    weights = np.exp(-2 * math.pi**2 * stiffness * squares)
    return float(stiffness - 4 * math.pi**2 * stiffness**2 * (weights @ squares) / weights.sum())


def locate_transition(
    model: Callable[[int, float], Planar],
    sizes: Sequence[int] = (8, 32),
    seed: int = 0,
    *,
    atol: float = 0.002,
    between: Sequence[float] = (0.6, 2.0),
    max_steps: int = 10**6,
) -> Transition:
    """Find the zero of `flow_invariant` in K, to a standard error of `atol`.

    Short runs bisect the range `between`. A parabola is then fitted to runs 2.5% to either side,
    and to ever longer ones at the latest estimate.

    Args:
        model: `Villain` or `XY`.
        sizes: A small and a large lattice.
        seed: Equal seeds give equal results.
        atol: The error wanted on K.
        between: Stiffnesses on either side of the transition.
        max_steps: The total steps of a chain on the large lattice at which it gives up.
    """
    sizes, (low, high) = (
        arguments.counts("sizes", sizes, 2, 4),
        arguments.lengths("between", between, 2),
    )
    if sizes[0] >= sizes[1] or low >= high:
        raise InputError("`sizes` and `between` must each list a smaller and then a larger number.")
    atol, max_steps = arguments.positive("atol", atol), _checks.integer("max_steps", max_steps)
    rng = np.random.default_rng(_checks.seed(seed))
    couplings: list[float] = []
    found: list[Estimate] = []

    def run(coupling: float, steps: int, settled: bool) -> Estimate:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the fit is judged as a whole
            runs = [
                model(size, coupling).run(
                    steps, int(rng.integers(2**62)), warmup=max(64, size**2 // 8 if settled else 0)
                )
                for size in sizes
            ]
        couplings.append(coupling)
        found.append(sampling.stack([sampling.chain_mean(r.history["helicity"]) for r in runs]))
        return found[-1]

    ends = low, high
    while high > low * (1 + 1.5 * _SPACING):
        middle = math.sqrt(low * high)
        helicity = run(middle, _SEARCH_STEPS, False)
        ordered = helicity.value[1] > 2 / math.pi and flow_invariant(helicity, sizes).value < 0
        low, high = (low, middle) if ordered else (middle, high)

    first, centre, steps, spent = len(couplings), math.sqrt(low * high), _FIT_STEPS, 0
    anchor = None
    while True:
        if anchor is None or abs(centre / anchor - 1) > 0.8 * _SPACING:
            anchor, sides = centre, 0
        if steps >= 4 * sides:
            sides = max(steps // 2, _FIT_STEPS)
            for side in -1, 1:
                run(anchor * (1 + side * _SPACING), sides, True)
        run(centre, steps, True)
        spent += steps
        fitted = np.abs(np.array(couplings) / anchor - 1) < 1.5 * _SPACING
        fitted[:first] = False
        flow = flow_invariant(sampling.stack([found[i] for i in np.flatnonzero(fitted)]), sizes)
        root = _zero(np.array(couplings)[fitted], flow, anchor)
        centre = float(
            np.clip(root.value, anchor * (1 - 2 * _SPACING), anchor * (1 + 2 * _SPACING))
        )
        if not ends[0] < centre < ends[1]:
            raise NumericalError(
                f"No transition was found between K = {ends[0]:g} and {ends[1]:g}. Widen `between`."
            )
        inside = abs(centre / anchor - 1) <= 0.8 * _SPACING
        if (inside and root.error <= atol and root.reliable) or spent >= max_steps:
            break
        wanted = spent * (1.2 * (root.error / atol) ** 2 - 1) if inside else 0
        steps = int(np.clip(wanted, steps, _MOST_GROWTH * steps)) if inside else steps
        steps = max(min(steps, max_steps - spent), _FIT_STEPS)
    if not (inside and root.error <= atol and root.reliable):
        root = replace(root, reliable=root.reliable & inside)
        warnings.warn(
            f"Gave up at max_steps={max_steps:,}, with K = {root}. Raise `max_steps` or `atol`.",
            PrecisionWarning,
            stacklevel=2,
        )
    helicity = sampling.stack(found)
    flow = flow_invariant(helicity, sizes)
    return Transition(replace(root, seed=seed), sizes, np.array(couplings), helicity, flow, fitted)


def _zero(couplings: np.ndarray, flow: Estimate, anchor: float) -> Estimate:
    """The zero near `anchor` of the weighted parabola through the points."""
    design = np.vander(couplings / anchor - 1, 3) / flow.error[:, None]
    solver = np.linalg.pinv(design) / flow.error

    def zero(values: np.ndarray) -> float:
        a, b, c = solver @ values
        return anchor * (1 + 2 * c / (abs(b) + np.sqrt(np.maximum(b * b - 4 * a * c, 0))))

    return sampling.derive(zero, flow)
