"""Architectures side by side, and which of them their statistics tell apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from numpy.typing import ArrayLike

from nnft import _checks, _seeds, sampling
from nnft._display import Brief, Shown, table
from nnft._files import PathLike
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.sampling._statistics import significance
from nnft.theory._studies.arguments import whole_numbers
from nnft.theory._studies.gaussian_limit import Builder, GaussianLimit, gaussian_limit
from nnft.theory._studies.symmetry import Symmetry, symmetries

STATISTICS = ("alpha4", "alpha6", "amplitude", "depth_exponent")


@dataclass(frozen=True, repr=False)
class ArchitectureComparison(Brief, Shown):
    """What `compare` found, by the architectures' names. Printing it gives the tables."""

    limits: dict[str, GaussianLimit]
    symmetries: dict[str, dict[str, Symmetry]]

    @property
    def differences(self) -> dict[tuple[str, str], list[str]]:
        """For each two, the statistics that differ by over four errors, then the symmetries."""
        found = {}
        for one, other in combinations(self.limits, 2):
            gaps = {
                name: getattr(self.limits[one], name) - getattr(self.limits[other], name)
                for name in STATISTICS
            }
            found[one, other] = [
                name
                for name, gap in gaps.items()
                if abs(gap.value) > significance.margin(gap.error)
            ]
            found[one, other] += [
                name
                for name, symmetry in self.symmetries[one].items()
                if symmetry.holds_for != self.symmetries[other][name].holds_for
            ]
        return found

    def __str__(self) -> str:
        changes = list(next(iter(self.symmetries.values())))
        statistics = [
            [name, *(str(getattr(limit, statistic)) for statistic in STATISTICS)]
            for name, limit in self.limits.items()
        ]
        invariances = [
            [name, *(found[change].holds_for for change in changes)]
            for name, found in self.symmetries.items()
        ]
        blocks = table(["", *STATISTICS], statistics), table(["symmetry of", *changes], invariances)
        verdicts = [
            f"{one} and {other}: "
            + (f"told apart by {', '.join(names)}" if names else "cannot be told apart")
            for (one, other), names in self.differences.items()
        ]
        return "\n\n".join([*blocks, "\n".join(verdicts)])


@sampling.long_job()
def compare(
    builders: Mapping[str, Builder],
    x: ArrayLike,
    *,
    widths: Sequence[int] = (32, 64, 128, 256),
    depths: Sequence[int] = (2, 4, 8),
    samples: int = 20_000,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> ArchitectureComparison:
    """`gaussian_limit` and `symmetries` of each named architecture, on the same inputs.

    Args:
        builders: For each name, a function that makes a network from a list of hidden widths.
        x: Two inputs or more.
        widths: Three or more widths.
        depths: Two or more depths.
        samples: How many networks to draw at each size.
        seed: Equal seeds give equal draws.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.
    """
    if not isinstance(builders, Mapping) or not builders:
        raise InputError("`builders` must map names to functions, such as {'mlp': nn.mlp}.")
    limits, kept, seed = {}, {}, _checks.seed(seed)
    across, deeper = whole_numbers("widths", widths), whole_numbers("depths", depths, 10_000)
    for number, (name, build) in enumerate(builders.items()):
        its_seed = _seeds.offset(seed, number * (len(across) + len(deeper)))
        limits[name] = gaussian_limit(
            build, x, widths=widths, depths=depths, samples=samples, seed=its_seed
        )
        quietest = build([int(across[-1])] * deeper[0])
        kept[name] = symmetries(quietest, x, samples=max(samples // 5, 64), seed=its_seed)
    return ArchitectureComparison(limits, kept)
