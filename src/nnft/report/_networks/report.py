"""A report: the results behind it, and its three forms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling, theory
from nnft._display import Facts, Note, Part
from nnft._files import PathLike
from nnft.errors import NnftError, NoTheoryError, NumericalError, TooLargeError
from nnft.jobs.progress import progress_bar
from nnft.jobs.scope import Executor
from nnft.nn._inputs import checked_inputs
from nnft.report._networks import words
from nnft.report._networks.survey import SurveyReport
from nnft.report._networks.training import training_parts, training_record, with_training
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, strict_json
from nnft.theory._studies.diagnosis import Diagnosis
from nnft.theory._studies.flow_scan import FlowScan
from nnft.theory._studies.weight_scan import WeightScan
from nnft.theory._studies.width_scan import WidthScan
from nnft.theory._training.result import Training
from nnft.theory._width.mlp import gaussian_mlp

_SCANS = ("weights", "flows", "widths")


@dataclass(repr=False)
class Report(Paged):
    """What `make` found for an MLP. The scans behind the figures run on first use."""

    diagnosis: Diagnosis
    source: str = "given"
    notes: Sequence[str] = field(default_factory=list)
    effort: float = 1.0
    training: Training | None = None

    @cached_property
    def widths(self) -> WidthScan:
        """The network measured at several widths."""
        return theory.scan_widths(self.diagnosis, effort=self.effort)

    @cached_property
    def weights(self) -> WeightScan:
        """Its commonest layer at several σw."""
        return theory.scan_weights(self.diagnosis, effort=self.effort)

    @cached_property
    def flows(self) -> FlowScan:
        """That layer's flows below, at and above criticality."""
        return theory.scan_flows(self.diagnosis, effort=self.effort)

    def _parts(self) -> list[Part]:
        found = self.diagnosis
        return [
            words.headline(found),
            Facts(self._facts()),
            *words.verdict(found),
            words.what_to_change(words.advice(found)),
            *training_parts(self.training),
            *map(Note, self.notes),
        ]

    def _facts(self) -> list[tuple[str, str]]:
        found = self.diagnosis
        return [
            ("Network", words.network(found)),
            ("Inputs", f"{self.source}: {words.inputs(found)}"),
            *words.key_numbers(found),
        ]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in which None stands for infinite or undefined."""
        found = self.diagnosis
        point, critical = found.fixed_point, found.critical
        measured_u = None
        if found.measured_u is not None:
            measured_u = strict_json(found.measured_u[-1]) | {"seed": found.seed}
        return strict_json(
            {
                "version": RESULT_VERSION,
                "phase": point.phase,
                "chi_perp": point.chi_perp,
                "chi_parallel": point.chi_parallel,
                "variance": point.variance,
                "correlation": point.correlation,
                "depth_scale": point.depth_scale,
                "gradient_depth_scale": point.gradient_depth_scale,
                "depth": found.depth,
                "log10_gradient_gain": found.log10_gradient_gain,
                "u": found.u,
                "u_measured": measured_u,
                "regime": found.regime,
                "critical": critical and {"sigma_w": critical.sigma_w, "sigma_b": critical.sigma_b},
                "network": {
                    "activation": found.bulk.activation.label,
                    "width": found.bulk.width,
                    "sigma_w": found.bulk.sigma_w,
                    "sigma_b": found.bulk.sigma_b,
                    "uniform": found.uniform,
                },
                "data": {
                    "source": self.source,
                    "rows": found.data_shape[0],
                    "features": found.data_shape[1],
                    "mean_square": found.data_mean_square,
                    "rows_used": found.rows.tolist(),
                },
                "verdict": [words.headline(found), *words.verdict(found)],
                "advice": words.advice(found),
                "notes": list(self.notes),
                "training": self.training and training_record(self.training),
            }
        )

    def page(self) -> Page:
        """The page, which a notebook shows. A figure that fails gives way to the reason."""
        found = self.diagnosis
        mixed = " The phase diagram and figures 5 to 7 repeat the commonest layer."
        page = Page(
            "nnft report",
            words.headline(found),
            paragraphs=words.verdict(found),
            advice=words.advice(found),
            facts=[*self._facts(), *(("Note", note) for note in self.notes)],
            legend=words.LEGEND + ("" if found.uniform else mixed),
            pictures=self._pictures(),
            footer=[words.NOTATION, words.rows_used(found)],
            tone=found.fixed_point.phase,
        )
        return with_training(page, self.training)

    def _pictures(self) -> list[Picture]:
        from nnft.report._networks.figures import FIGURES, picture  # loads matplotlib

        results: dict[str, object] = {"diagnosis": self.diagnosis}
        pictures = []
        with progress_bar("Report", len(_SCANS) + len(FIGURES)) as advance:
            for name in _SCANS:
                results[name] = self._scan_or_error(name)
                advance()
            for number in range(len(FIGURES)):
                pictures.append(picture(number, results))
                advance()
        return pictures

    def _scan_or_error(self, name: str) -> WeightScan | FlowScan | WidthScan | NnftError:
        """Run a scan. One that fails costs the page its figures, but not its verdict."""
        try:
            return getattr(self, name)
        except (NumericalError, NoTheoryError, TooLargeError) as error:
            return error


def make(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    rows: int = 12,
    seed: int = 0,
    effort: float = 1.0,
    source: str = "given",
    notes: Sequence[str] = (),
    training: Training | None = None,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Report | SurveyReport:
    """Diagnose a network on your data, as `nnft report` does.

    Args:
        net: Any network. One that is no MLP gets a survey of its layers, from `theory.survey`.
        x: The inputs, one for each row.
        rows: How many of them to use, from 2 to 64.
        seed: Fixes the choice of rows and all draws.
        effort: Scales the number of networks behind the figures, from 0.01 to 10,000.
        source: The name of the data.
        notes: Sentences to add at the end.
        training: An ensemble from `theory.train`, which gets a section of its own.
        executor: Where to draw networks: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `effort` extends it. With this or
            `executor`, the scans behind the figures run now, and not on first use.

    Returns:
        A result to print, or to turn into `to_dict()`, `html()` or, in a notebook, `page()`.

    Examples:
        With ReLU, χ⊥ = σw²/2, so σw = 1 is too small and σw = √2 is critical.

        >>> import numpy as np
        >>> from nnft import nn, report
        >>> x = np.random.default_rng(0).normal(size=(20, 4))
        >>> made = report.make(nn.mlp([256] * 4, "relu", sigma_w=1.0, sigma_b=0.0), x)
        >>> print(made)
        This network is ordered and ...
        >>> result = made.to_dict()
        >>> round(result["chi_perp"], 3), round(result["critical"]["sigma_w"], 3)
        (0.5, 1.414)
    """
    effort = _checks.real("effort", effort, 0.01, 1e4)
    _checks.instance("source", source, str, "text")
    _checks.instance("notes", notes, list | tuple, "a list of sentences")
    _checks.instance("training", training, Training | None, "the result of theory.train")

    @sampling.long_job("effort")
    def report(
        net: nn.Sequential,
        x: ArrayLike | nn.Inputs,
        rows: int,
        seed: int,
        effort: float,
        **where: object,
    ) -> Report | SurveyReport:
        mlp = gaussian_mlp(net)
        if mlp is None or mlp.rescaled:  # its advice would be about other sigmas than those written
            found = theory.survey(net, x, rows=rows, seed=seed, effort=effort)
            return SurveyReport(found, source, notes, training, effort)
        diagnosis = theory.diagnose(net, checked_inputs("x", x).x, rows=rows, seed=seed)
        made = Report(diagnosis, source, notes, effort, training)
        if executor is not None or checkpoint is not None:  # they apply only within this call
            for scan in _SCANS:
                made._scan_or_error(scan)
        return made

    return report(net, x, rows, seed, effort, executor=executor, checkpoint=checkpoint)
