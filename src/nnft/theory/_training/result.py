"""What is known of an ensemble after training, from the records of its networks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnft import sampling
from nnft._display import Tabular
from nnft._pytrees import Numbers
from nnft.sampling import Estimate
from nnft.sampling._statistics.dominance import widened_where_dominated
from nnft.sampling._statistics.estimate import BLOCKS
from nnft.sampling._statistics.pooled import pooled_cumulants
from nnft.theory._training.descent import Record

_SHOWN = ("train_error", "test_error", "ntk_drift", "output_kurtosis", "correlation_depth")


class KernelLimit(NamedTuple):
    """Gradient descent in the kernel limit, where the NTK stays fixed and the output Gaussian."""

    mean: np.ndarray
    kernel: np.ndarray
    variance: np.ndarray
    train_error: np.ndarray
    test_error: np.ndarray


@dataclass(frozen=True, repr=False)
class Training(Tabular):
    """An ensemble at each of `steps`, which is the first axis of every estimate.

    Outputs are recorded at the first test inputs, and kernels at the first few of those (the
    probes). Without test data, the training data stands in for it.
    """

    steps: np.ndarray
    learning_rate: float
    parameterization: str
    depth: int
    """The layers with parameters after the first."""
    classifies: bool
    """Whether the targets are one-hot rows or signs, so that `misclassified` means something."""
    has_test: bool
    prediction: KernelLimit | None
    """With the same shapes as the estimates of the same names."""
    prediction_note: str
    """Why there is no prediction, or what it leaves out."""
    records: Record
    """Arrays of shape (networks, steps, …)."""
    seed: int

    @property
    def networks(self) -> int:
        """The size of the ensemble."""
        return len(self.outputs)

    @property
    def outputs(self) -> np.ndarray:
        """Shape (networks, steps, recorded inputs, outputs)."""
        return np.asarray(self.records.outputs)

    def _mean(self, values: Numbers) -> Estimate:
        """Averages over blocks of networks stand in for them, so the jackknife is quick."""
        sums = self._block_sums(values)
        counts = self._block_sums(np.ones(len(values))).reshape(-1, *[1] * (sums.ndim - 1))
        both = np.stack(np.broadcast_arrays(sums, counts), 1)
        return self._labelled(sampling.jackknife(both, lambda kept: np.divide(*kept.sum(0))))

    def _positive_mean(self, values: Numbers) -> Estimate:
        """In deep, narrow networks such values are log-normal, and a few set their mean."""
        return widened_where_dominated(self._mean(values), np.asarray(values))

    def _mean_kernel(self, kernels: Numbers) -> Estimate:
        """An entry is bounded by its diagonals, √(Kaa·Kbb), and is as doubtful as that bound."""
        roots = np.sqrt(np.abs(np.diagonal(kernels, axis1=-2, axis2=-1)))
        return widened_where_dominated(self._mean(kernels), roots[..., None] * roots[..., None, :])

    def _block_sums(self, values: Numbers) -> np.ndarray:
        blocks = range(min(len(values), BLOCKS))
        return np.array([values[block::BLOCKS].sum(0, dtype=float) for block in blocks])

    def _labelled(self, estimate: Estimate) -> Estimate:
        return replace(estimate, samples=self.networks, method="trained", seed=self.seed)

    @cached_property
    def _squared_errors(self) -> Estimate:
        return self._positive_mean(self.records.errors[..., 0])

    @property
    def train_error(self) -> Estimate:
        """The mean squared error, over inputs, outputs and networks."""
        return self._squared_errors[:, 0]

    @property
    def test_error(self) -> Estimate:
        """The same on the test data."""
        return self._squared_errors[:, 1]

    @property
    def gap(self) -> Estimate:
        """The test error less the training error."""
        return self.test_error - self.train_error

    @cached_property
    def misclassified(self) -> Estimate:
        """Shape (steps, 2): the share of training and of test inputs that a network gets wrong."""
        return self._mean(self.records.errors[..., 1])

    @cached_property
    def mean(self) -> Estimate:
        """The mean output at the probes, shape (steps, probes, outputs)."""
        return self._mean(self.outputs[:, :, : self.records.ntk.shape[-1]])

    @cached_property
    def kernel(self) -> Estimate:
        """The covariance of the outputs over networks, averaged over outputs, at the probes."""
        f = self.outputs[:, :, : self.records.ntk.shape[-1]]
        f = f - f.mean(0)
        return self._mean_kernel(f @ f.mT * (len(f) / (len(f) - 1) / f.shape[-1]))

    @cached_property
    def hidden_kernel(self) -> Estimate:
        """The mean of G, the Gram matrix of the last hidden layer, at the probes."""
        return self._mean_kernel(self.records.hidden_kernel)

    @cached_property
    def ntk(self) -> Estimate:
        """The mean empirical NTK of the first output at the probes."""
        return self._mean_kernel(self.records.ntk)

    @cached_property
    def ntk_drift(self) -> Estimate:
        """The mean over networks of ‖Θt − Θ₀‖/‖Θ₀‖."""
        ntk = self.records.ntk
        start = np.linalg.norm(ntk[:, :1], axis=(2, 3))
        return self._mean(np.linalg.norm(ntk - ntk[:, :1], axis=(2, 3)) / np.where(start, start, 1))

    @cached_property
    def jacobian(self) -> Estimate:
        """𝒥, the mean of |∂f/∂z|² at the first layer."""
        return self._positive_mean(self.records.jacobian)

    @property
    def chi_perp(self) -> Estimate:
        """𝒥 for each layer: the factor on the squared distance between nearby inputs."""
        return self.jacobian ** (1 / max(self.depth, 1))

    @property
    def depth_scale(self) -> Estimate:
        """The layers over which the correlation of nearby inputs leaves or nears 1 e-fold.

        It is 1/|ln χ⊥| once the change in the size of the signal is divided out of 𝒥.
        """

        def scale(jacobian: np.ndarray, squares: np.ndarray) -> np.ndarray:
            factor = jacobian * squares[:, 0] / (squares[:, 1] + 1e-300)
            return self.depth / (np.abs(np.log(factor + 1e-300)) + 1e-300)

        return sampling.derive(scale, self.jacobian, self._positive_mean(self.records.squares))

    @cached_property
    def _cumulants(self) -> Estimate:
        f = self.outputs.reshape(*self.outputs.shape[:2], -1).astype(float)
        f -= f.mean(0)
        sums = np.stack([self._block_sums(f**power) for power in range(5)], 1)
        total = sums.sum(0)

        def pooled(kept: np.ndarray) -> np.ndarray:
            left_out = np.setdiff1d(np.arange(len(sums)), kept)
            return pooled_cumulants(*(total - sums[left_out].sum(0)))

        found = self._labelled(sampling.jackknife(np.arange(len(sums)), pooled))
        sizes = np.stack([(np.abs(f) ** order).mean(-1) for order in (2, 3, 4)], 1)
        return widened_where_dominated(found, sizes)

    @property
    def variance(self) -> Estimate:
        """κ₂ of an output, averaged over the recorded inputs and the outputs."""
        return self._cumulants[0]

    @property
    def skewness(self) -> Estimate:
        """The same average of κ₃, over that of κ₂^(3/2). It vanishes before training."""
        return self._cumulants[1]

    @property
    def kurtosis(self) -> Estimate:
        """The same average of κ₄, over that of κ₂². The quartic coupling is −kurtosis/κ₂²."""
        return self._cumulants[2]

    def table(self) -> tuple[list[str], list[tuple[object, ...]]]:
        """The names of the columns that `print` shows, and their rows."""
        found = {
            name: measured for name, (_, measured) in self.quantities().items() if name in _SHOWN
        }
        return ["steps", *found], list(zip(self.steps, *found.values(), strict=True))

    def quantities(self) -> dict[str, tuple[np.ndarray | None, Estimate]]:
        """Each number that is followed over time: its kernel limit, if known, and its estimate."""
        limit, zero = self.prediction, np.zeros(len(self.steps))
        found = {
            "train_error": (limit and limit.train_error, self.train_error),
            "test_error": (limit and limit.test_error, self.test_error),
            "train_misclassified": (None, self.misclassified[:, 0]),
            "test_misclassified": (None, self.misclassified[:, 1]),
            "output_variance": (limit and limit.variance, self.variance),
            "output_skewness": (limit and zero, self.skewness),
            "output_kurtosis": (limit and zero, self.kurtosis),
            "ntk_drift": (limit and zero, self.ntk_drift),
            "jacobian": (None, self.jacobian),
            "correlation_depth": (None, self.depth_scale),
        }
        missing = set()
        if not self.has_test:
            missing |= {"test_error", "test_misclassified"}
        if not self.classifies:
            missing |= {"train_misclassified", "test_misclassified"}
        return {name: both for name, both in found.items() if name not in missing}
