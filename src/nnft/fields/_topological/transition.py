"""The Berezinskii–Kosterlitz–Thouless transition, located by finite-size scaling.

At infinite size the helicity Y jumps there from 2/π to zero: Nelson and Kosterlitz (1977).
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnft import _checks, _seeds, sampling
from nnft._display import Brief, Shown
from nnft._files import PathLike
from nnft.errors import ConvergenceWarning, InputError, NumericalError
from nnft.fields import _arguments as arguments
from nnft.fields._topological.planar import Planar
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate
from nnft.sampling._precision import needed_growth, warn_gave_up

_SPACING = 0.025  # the relative distance in K from the fit's anchor to its runs on either side
_TRUSTED = 0.8 * _SPACING  # how far from the anchor the fitted zero is believed
# Rare, wide vortex pairs give the helicity a long tail, and shorter runs understate its error.
_SEARCH_STEPS, _FIT_STEPS = 256, 1024
_MOST_GROWTH = 4  # of the length of one run over the last


@dataclass(frozen=True, eq=False, repr=False)
class Transition(Shown, Brief):
    """Where the helicity modulus flows as it must at the transition."""

    stiffness: Estimate
    """K_c, with its statistical error."""
    systematic: float
    """How far K_c moves without the last term of the flow: a guide to the finite-size bias."""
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
        """T_c = 1/K_c."""
        return 1 / self.stiffness

    def __str__(self) -> str:
        doubt = "" if self.stiffness.reliable else " The error is NOT RELIABLE."
        return (
            f"K_c = {self.stiffness} and T_c = {self.temperature}, from lattices of side "
            f"{self.sizes[0]} and {self.sizes[1]}. Finite size may shift K_c by up to about "
            f"{self.systematic:.2g}.{doubt}"
        )


def flow_invariant(helicity: Estimate, sizes: Sequence[int], *, cubic: bool = True) -> Estimate:
    """c = (x₁ − x₂)/ln(L₂/L₁) − x₁x₂(1 + (x₁ + x₂)/4), which is zero at the transition.

    Here x ≈ πY − 2 is the excess of the helicity over its jump. On the critical trajectory
    dx/d ln L = −x² − x³/2, and c is negative at lower temperatures.

    Args:
        helicity: Y, with a last axis for the two sizes.
        sizes: The smaller side L₁ and the larger side L₂.
        cubic: Whether to keep the x³ term. Without it the zero lies at too large a stiffness.
    """
    sizes = _two_sizes(sizes)
    if not isinstance(helicity, Estimate) or helicity.shape[-1:] != (2,):
        raise InputError("`helicity` must be an Estimate whose last axis holds the two sizes.")
    jump, step = 2 / math.pi, 1e-4
    slope = (winding_helicity(jump + step) - winding_helicity(jump - step)) / (2 * step)
    small, large = (math.pi / slope * (helicity[..., i] - winding_helicity(jump)) for i in (0, 1))
    flow = small * large
    if _checks.flag("cubic", cubic):
        flow = flow * (1 + (small + large) / 4)
    return (small - large) / math.log(sizes[1] / sizes[0]) - flow


def _two_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    sizes = arguments.counts("sizes", sizes, 2, 4)
    if sizes[0] >= sizes[1]:
        raise InputError(f"`sizes` must list a smaller and then a larger side, not {sizes}.")
    return sizes


def winding_helicity(stiffness: float) -> float:
    """The helicity of spin waves and windings on a square torus. At K = 2/π it is the jump."""
    stiffness = arguments.number("stiffness", stiffness, 0.02)
    # Y = K − 4π²K²⟨w²⟩, over windings w of weight exp(−2π²Kw²)
    squares = np.arange(-20, 21) ** 2
    weights = np.exp(-2 * math.pi**2 * stiffness * squares)
    return float(stiffness - 4 * math.pi**2 * stiffness**2 * (weights @ squares) / weights.sum())


@sampling.long_job("max_steps")
def locate_transition(
    model: Callable[[int, float], Planar],
    sizes: Sequence[int] = (8, 32),
    seed: int = 0,
    *,
    atol: float = 0.002,
    between: Sequence[float] = (0.6, 2.0),
    max_steps: int = 10**5,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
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
        executor: Where the chains run, as for `nnft.measure`.
        checkpoint: A file that keeps the work. A finer `atol` continues from it.

    Returns:
        K_c as `stiffness` and its inverse as `temperature`, with the runs that they rest on.
    """
    _checks.instance("model", model, Callable, "a class, such as fields.Villain")
    sizes, (low, high) = _two_sizes(sizes), arguments.lengths("between", between, 2)
    if low >= high:
        raise InputError(f"`between` must list a smaller and then a larger K, not {between}.")
    atol, max_steps = arguments.positive("atol", atol), _checks.integer("max_steps", max_steps)
    scan = _Scan(model, sizes, _seeds.generator(seed))
    centre = anchor = _bisect(scan, low, high)
    steps, side_steps, spent = 2 * _FIT_STEPS, 0, 0
    while True:
        if abs(centre / anchor - 1) > _TRUSTED:
            anchor, side_steps = centre, 0
        if steps >= 4 * side_steps:
            side_steps = max(steps // 2, _FIT_STEPS)
            for side in -1, 1:
                scan.run(anchor * (1 + side * _SPACING), side_steps)
        latest = scan.run(centre, steps)
        spent += steps
        fitted, root = scan.fit(anchor)
        centre = anchor * float(np.clip(root.value / anchor, 1 - 2 * _SPACING, 1 + 2 * _SPACING))
        if not low < centre < high:
            raise NumericalError(
                f"No transition was found between K = {low:g} and {high:g}. Widen `between`."
            )
        # The latest run is the longest, and speaks for the convergence of the whole fit.
        inside = abs(centre / anchor - 1) <= _TRUSTED
        reliable = np.isfinite(root.error) & np.all(latest.reliable) & inside
        if reliable and root.error <= atol and spent > steps:  # the first centre was a guess
            break
        if spent >= max_steps:
            warn_gave_up(f"max_steps={max_steps:,}", f"K = {root}", "Raise `max_steps` or `atol`.")
            break
        if inside:
            wanted = spent * (needed_growth(float(root.error) / atol) - 1)
            least = steps if reliable else 2 * steps
            steps = int(min(np.clip(wanted, least, _MOST_GROWTH * steps), max_steps))
    helicity, root = sampling.stack(scan.helicities), replace(root, reliable=reliable, seed=seed)
    flow = flow_invariant(helicity, sizes)
    systematic = float(abs(scan.fit(anchor, cubic=False)[1].value - root.value))
    return Transition(root, systematic, sizes, np.array(scan.couplings), helicity, flow, fitted)


@dataclass
class _Scan:
    """The runs so far, each at both sizes."""

    model: Callable[[int, float], Planar]
    sizes: tuple[int, ...]
    rng: np.random.Generator
    couplings: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    helicities: list[Estimate] = field(default_factory=list)

    def run(self, coupling: float, steps: int) -> Estimate:
        found = []
        for size in self.sizes:
            # By local moves, the widest vortex pairs take a time L² to appear.
            warmup = max(64, size**2 // 8 if steps >= _FIT_STEPS else 0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # only the helicity counts
                # Runs of different lengths share no seed, and so no part of a checkpoint.
                seed = int(self.rng.integers(2**62)) ^ steps
                run = self.model(size, coupling).run(steps, seed, warmup=warmup)
            found.append(sampling.chain_mean(run.history["helicity"]))
        self.couplings.append(coupling)
        self.lengths.append(steps)
        self.helicities.append(sampling.stack(found))
        return self.helicities[-1]

    def fit(self, anchor: float, cubic: bool = True) -> tuple[np.ndarray, Estimate]:
        """The long runs near `anchor`, and the zero of a parabola through them.

        They are weighted by their lengths. Their own errors would favour runs with few vortices.
        """
        offsets, lengths = np.array(self.couplings) / anchor - 1, np.array(self.lengths)
        fitted = (np.abs(offsets) < 1.5 * _SPACING) & (lengths >= _FIT_STEPS)
        weights = np.sqrt(lengths[fitted])
        solver = np.linalg.pinv(np.vander(offsets[fitted], 3) * weights[:, None]) * weights

        def zero(values: np.ndarray) -> float:
            # The root of a·x² + b·x + c that is nearer to 0, for a falling curve.
            a, b, c = solver @ values
            return anchor * (1 + 2 * c / (abs(b) + np.sqrt(np.maximum(b * b - 4 * a * c, 0))))

        helicity = sampling.stack([self.helicities[i] for i in np.flatnonzero(fitted)])
        return fitted, sampling.derive(zero, flow_invariant(helicity, self.sizes, cubic=cubic))


def _bisect(scan: _Scan, low: float, high: float) -> float:
    while high > low * (1 + _SPACING):
        middle = math.sqrt(low * high)
        helicity = scan.run(middle, _SEARCH_STEPS)
        # c is negative in the hot phase too, once both sizes have fallen below 2/π.
        cold = helicity.value[1] > 2 / math.pi and flow_invariant(helicity, scan.sizes).value < 0
        low, high = (low, middle) if cold else (middle, high)
    return math.sqrt(low * high)
