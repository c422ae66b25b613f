"""The tensors of `Corrections` for any network.

Each is a covariance or a shift of `OutputCovariance`. A network's NTK is the mean of ḟ ḟ over
the random changes of its parameters, so a product of two NTKs needs two independent tangents:

    B[ab,cd] = E[Θ₁₂(a,b) Θ₁₂(c,d)] = E[ḟ₁a ḟ₂b ḟ′₁c ḟ′₂d]

Here output unit 1 pairs ḟa with ḟ′c, and unit 2 pairs ḟb with ḟ′d.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from nnft import _checks, _memory, nn, sampling
from nnft._checks import Entries
from nnft.errors import NoTheoryError, NumericalError
from nnft.nn._channels.groups import Mode
from nnft.nn._channels.plan import Plan
from nnft.nn._channels.readings import Covariance, Limit, Shift
from nnft.nn._channels.replicas import USUAL_SIZE, Effort, Question, answer
from nnft.sampling import Estimate
from nnft.theory._channels.readout import Output, OutputKurtosis

_PAIRINGS = (0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)
_COVARIANCES: dict[str, tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]] = {
    "V": ((0, 0, 0, 0), _PAIRINGS[:1]),
    "four_point": ((0, 0, 0, 0), _PAIRINGS),
    "A": ((1, 1, 2, 2), _PAIRINGS[:1]),
    "B": ((1, 1, 2, 2), _PAIRINGS[1:2]),
    "D": ((0, 0, 1, 1), _PAIRINGS[:1]),
    "F": ((0, 0, 1, 1), _PAIRINGS[1:2]),
    "ntk_covariance": ((1, 1, 2, 2), _PAIRINGS),
}
"""Which tangent each of the four indices has, and the pairings whose covariances are summed."""
_MATRICES = {"kernel": 0, "kernel_shift": 0, "ntk": 1, "ntk_shift": 1}
_KERNEL_RTOL, _SHIFT_RTOL = 0.003, 0.02
_ROUGH_SHIFT_ERROR, _MOST_GROWTH = 0.02, 16
_SHIFT_BIAS = 0.01
"""The u of a population, which is about the relative bias of a shift."""
_BYTES_PER_ENTRY, _SMALLEST_VARIANCE = 4096, 1e-140


class SampledTensors:
    """Each tensor is sampled when it is asked for, with the same seed."""

    def __init__(
        self, net: nn.Sequential, x: nn.Inputs, at: Entries | None, normalize: bool, effort: Effort
    ) -> None:
        self.whole, self.normalize, self.effort = at is None, normalize, effort
        self.output, self.chosen = Output(net, x), np.empty((0, 4), int)
        if at is not None:
            self.output, self.chosen = self.output.only(_checks.entries(at, 4, len(x)))
        self.points = len(self.output.inputs)
        self.largest_u = 0.0
        """At any input of the entries, once `four_point` has been read."""

    def check(self) -> None:
        """Raise `NoTheoryError` now if a layer has no theory at all."""
        net = self.output.net
        if net.readout is None:
            reason = NoTheoryError("the network must end in a Dense layer")
            raise net.blame(len(net.layers) - 1, reason)
        self._plan("influence", 0)(USUAL_SIZE)

    @property
    def is_exact(self) -> bool:
        """Whether there is one average over channels, so that V has no higher orders."""
        return self._plan("influence", 0)(USUAL_SIZE).averages <= 1

    def shift_by_heads(self) -> float:
        """Roughly the largest S/K, if there is attention, whose keys shift it by 1/key_dim.

        That can far exceed u, and V is then off by about as much.
        """
        plan = self.output.plan(Mode(USUAL_SIZE, "shift"))
        if not any(group.shift_only for group in plan.groups) or "shift" in plan.obstacles:
            return 0.0
        diagonal = [(row,) * 4 for row in range(min(self.points, 3))]

        def shift(samples: int) -> Estimate:
            effort = self.effort._replace(rtol=None, samples=samples)
            return SampledTensors(*self.output, diagonal, True, effort).read("kernel_shift")

        found = shift(1)
        if (shortfall := found.error.max() / _ROUGH_SHIFT_ERROR) > 1:
            found = shift(int(found.samples * min(shortfall**2, _MOST_GROWTH)))
        return float(np.abs(found.value).max())

    def _plan(self, purpose: str, tangents: int) -> Callable[[int], Plan]:
        def plan(size: int) -> Plan:
            found = self.output.plan(Mode(size, purpose, tangents))  # type: ignore[arg-type]
            obstacle = {"shift": "shift", "influence": "ntk" if tangents else ""}.get(purpose, "")
            if obstacle in found.obstacles:
                raise NoTheoryError(found.obstacles[obstacle])
            return found

        return plan

    def _entries(self, order: int) -> tuple[np.ndarray, tuple[int, ...]]:
        """The rows at each entry, and the shape of the result."""
        if not self.whole:
            return self.chosen[:, :order], (len(self.chosen),)
        size = _BYTES_PER_ENTRY * self.points**order
        _memory.tensor_fits(order, self.points, size, self.effort.memory)
        shape = (self.points,) * order
        return np.indices(shape).reshape(order, -1).T, shape

    def _units(self, flat: np.ndarray, side: int, entries: np.ndarray) -> np.ndarray:
        """What each entry is divided by, from a reading that starts with a matrix of this side."""
        variance = flat[: side**2 : side + 1][entries]
        if ((variance > 0) & (variance < _SMALLEST_VARIANCE)).any():
            raise NumericalError(
                "The signal shrinks so much with depth that its square is outside the range of "
                "float64. Move sigma_w towards criticality, or use fewer layers."
            )
        if not self.normalize:
            return np.ones(len(entries))
        return np.sqrt(np.where(variance > 0, variance, np.inf)).prod(1)

    def read(self, name: str) -> Estimate:
        try:
            return self._matrix(name) if name in _MATRICES else self._covariance(name)
        except NoTheoryError as error:
            raise NoTheoryError(
                f"`{name}` has no theory here. {str(error).rstrip('.')}. Sample it with "
                "nnft.measure or kernels.sample."
            ) from None

    def _matrix(self, name: str) -> Estimate:
        (entries, shape), tangents = self._entries(2), _MATRICES[name]
        side, shifted = (1 + tangents) * self.points, name.endswith("shift")
        rows, columns = (entries + tangents * self.points).T
        places = rows * side + columns

        def result(flat: np.ndarray) -> np.ndarray:
            return flat[places + shifted * side**2] / self._units(flat, side, entries)

        if shifted:
            # A shift may vanish, so it is judged beside the size that u sets for it.
            u, at_width_one = self._coupling
            size = 2 ** int(np.clip(np.ceil(np.log2(at_width_one / _SHIFT_BIAS + 1)), 8, 16))

            def judged(flat: np.ndarray) -> np.ndarray:
                usual = u * np.abs(flat[places] / self._units(flat, side, entries)).max() / 2
                return np.append(result(flat), usual)[None]

            question = Question(self._plan("shift", tangents), Shift, judged, size, _SHIFT_RTOL)
        else:
            plan = self._plan("limit", tangents)
            question = Question(plan, Limit, lambda flat: result(flat)[None], 256, _KERNEL_RTOL)
        found = answer(question, self.effort)
        return sampling.derive(lambda flat: result(flat).reshape(shape), found)

    @property
    def rough_u(self) -> float:
        return self._coupling[0]

    @cached_property
    def _coupling(self) -> tuple[float, float]:
        """Roughly, the largest u at the first inputs, and what it is if all widths are one."""
        places = np.arange(min(self.points, 3)) * (self.points + 1)

        def by_group(flat: np.ndarray) -> np.ndarray:
            return flat[self.points**2 :].reshape(-1, len(places))

        def reading(plan: Plan) -> Covariance:
            return Covariance(plan, places, by_group=True, units=places[:, None])

        plan, effort = self._plan("influence", 0), self.effort._replace(rtol=None, samples=None)
        question = Question(plan, reading, lambda flat: by_group(flat).sum(0)[None], usual_rtol=0.2)
        shares = by_group(answer(question, effort).value)
        strengths = reading(plan(USUAL_SIZE)).strengths / USUAL_SIZE
        widths = 1 / np.where(strengths == 0, np.inf, strengths)
        return max(float(shares.sum(0).max()), 0.0), float(np.abs(widths @ shares).max())

    def _covariance(self, name: str) -> Estimate:
        (entries, shape), (tangent_of, pairings) = self._entries(4), _COVARIANCES[name]
        side = (1 + max(tangent_of)) * self.points
        rows = entries + self.points * np.array(tangent_of)
        pairs = np.sort(rows[:, pairings].reshape(len(rows), -1, 2, 2)) @ np.array([side, 1])
        diagonal = np.unique(entries) * (side + 1) if name == "four_point" else np.empty(0, int)
        picks = np.union1d(pairs, diagonal)
        places = side**2 + np.searchsorted(picks, pairs) @ np.array([len(picks), 1])
        # Small entries are judged beside the variances of their pairs, which bound them.
        variances = side**2 + np.searchsorted(picks, pairs) * (len(picks) + 1)

        def sizes(flat: np.ndarray) -> np.ndarray:
            """The reading is in units of each row's standard deviation, which this takes back."""
            std = np.sqrt(flat[: side**2 : side + 1].clip(0))
            return std[rows].prod(1) / self._units(flat, side, entries)

        def result(flat: np.ndarray) -> np.ndarray:
            return flat[places].sum(1) * sizes(flat)

        def judged(flat: np.ndarray) -> np.ndarray:
            bounds = np.sqrt(np.abs(flat[variances].prod(-1))).sum(1) * sizes(flat) / 4
            return np.append(result(flat), bounds.max())[None]

        def reading(plan: Plan) -> Covariance:
            return Covariance(plan, picks, units=np.column_stack(divmod(picks, side)) * (side + 1))

        question = Question(self._plan("influence", max(tangent_of)), reading, judged)
        found = answer(question, self.effort)
        if len(diagonal):
            own = side**2 + np.searchsorted(picks, diagonal) * (len(picks) + 1)
            self.largest_u = float(found.value[own].max())
        if len(pairings) == 1 or not self.output.readout.excess_kurtosis:
            return sampling.derive(lambda flat: result(flat).reshape(shape), found)

        def total(flat: np.ndarray, kurtosis: np.ndarray) -> np.ndarray:
            return (result(flat) + kurtosis / self._units(flat, side, entries)).reshape(shape)

        return sampling.derive(total, found, self._kurtosis(rows, max(tangent_of)))

    def _kurtosis(self, rows: np.ndarray, tangents: int) -> Estimate:
        probe = OutputKurtosis(self.output.readout, rows)

        def plan(size: int) -> Plan:
            return self.output.plan(Mode(size, "limit", tangents), probe)

        return answer(Question(plan, Limit, lambda flat: flat[None]), self.effort)
