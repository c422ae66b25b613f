"""The report on a network that is no MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nnft import theory
from nnft._display import Code, Facts, Note, Part, wrap
from nnft.errors import NumericalError, TooLargeError
from nnft.report._networks import survey_words, words
from nnft.report._networks.training import training_parts, training_record, with_training
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, drawn, strict_json
from nnft.sampling import Estimate
from nnft.theory._propagation.phase import DepthStudy
from nnft.theory._propagation.profile import Propagation
from nnft.theory._propagation.trunk import coupling_layer
from nnft.theory._studies.survey import Measured, Survey, affordable_networks
from nnft.theory._training.result import Training

_BY_LAYER = ("variance", "correlation", "token_correlation", "gain", "u", "u_layers", "block_ends")


def _depth_record(depth: DepthStudy) -> dict[str, object]:
    scale, critical = depth.critical, None
    if scale:
        names = "setting", "factor", "current", "value", "searched"
        critical = {name: getattr(scale, name) for name in names}
    return {
        "phase": depth.phase,
        "depth_scale": depth.leading and depth.laws[depth.leading].depth_scale,
        "laws": {
            name: law._asdict() | {"depth_scale": law.depth_scale}
            for name, law in depth.laws.items()
        },
        "continued_to": depth.continued_to,
        "tokens_collapse": depth.tokens_collapse,
        "critical": critical,
        **{name: getattr(depth.propagation, name) for name in _BY_LAYER},
        "log_gain_through_time": depth.through_time,
        "inputs_shape": depth.inputs.shape,
    }


@dataclass(frozen=True, repr=False)
class SurveyReport(Paged):
    """A `Report` for any network."""

    survey: Survey
    source: str = "given"
    notes: Sequence[str] = field(default_factory=list)
    training: Training | None = None
    effort: float = 1.0

    @cached_property
    def sampled(self) -> Propagation | None:
        """The calculation's quantities in real networks, at its inputs. It runs on first use."""
        net, depth, seed = self.survey.net, self.survey.depth, self.survey.seed
        if depth is None:
            return None
        try:
            samples = affordable_networks(net, depth.inputs.shape, self.effort)
            return theory.measure_propagation(net, depth.inputs, samples=samples, seed=seed)
        except (NumericalError, TooLargeError):  # as the survey says of its own networks
            return None

    def _measured_u(self) -> Estimate | None:
        found = self.survey
        measured: Measured | Propagation | None = found.measured
        if found.depth and found.depth.inputs.mask is not None:  # the survey's counts padding
            measured = (
                self.sampled if found.depth.inputs.shape[1:] == found.data_shape[1:] else None
            )
        if measured is None or measured.u is None:
            return None
        return measured.u[coupling_layer(found.net) - found.first]

    def _facts(self) -> list[tuple[str, str]]:
        found = self.survey
        shape = " × ".join(map(str, found.data_shape[1:]))
        return [
            ("Network", survey_words.layer_counts(found.net)),
            ("Inputs", f"{self.source}: {found.data_shape[0]:,} of shape {shape}"),
            *survey_words.key_numbers(found, self._measured_u()),
        ]

    def _notes(self) -> list[str]:
        return [*survey_words.notes(self.survey), *self.notes]

    def _parts(self) -> list[Part]:
        found = self.survey
        # `Code` is printed as it is: the headline stays on one line, however many faults it names.
        parts: list[Part] = [Code(survey_words.headline(found)), Facts(self._facts())]
        parts += survey_words.verdict(found)
        if advice := survey_words.advice(found):
            parts.append(words.what_to_change(advice))
        parts += training_parts(self.training)
        for title, reason in survey_words.left_out(found).items():
            parts.append(Code(wrap(f"{title}. {reason}", "Left out: ")))
        return [*parts, *map(Note, self._notes())]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in which None stands for infinite or undefined."""
        found = self.survey
        calculated = measured = None
        if found.calculated:
            calculated = found.calculated._asdict() | {"kernel": found.kernel}
        if found.measured:
            profile, u, gain, kernel = found.measured
            measured = profile._asdict() | {"u": u, "gain": gain, "kernel": kernel}
        return strict_json(
            {
                "version": RESULT_VERSION,
                "phase": None,
                **survey_words.before_read_out(found)._asdict(),
                "first_layer": found.first,
                "calculated": calculated,
                "measured": measured,
                "propagation": found.depth and _depth_record(found.depth),
                "faults": [fault.symptom for fault in survey_words.faults(found)],
                "left_out": survey_words.left_out(found),
                "data": {"source": self.source, "shape": found.data_shape, "rows_used": found.rows},
                "verdict": [survey_words.headline(found), *survey_words.verdict(found)],
                "advice": survey_words.advice(found),
                "notes": self._notes(),
                "seed": found.seed,
                "training": self.training and training_record(self.training),
            }
        )

    def _pictures(self) -> list[Picture]:
        from nnft import plot

        found, pictures = self.survey, []
        signal: tuple[Any, ...] = plot.layer_signal, found
        response: tuple[Any, ...] = plot.layer_response, found
        if found.depth:
            both = found.depth.propagation, self.sampled
            signal, response = (plot.depth_signal, *both), (plot.depth_response, *both)
        pictures.append(
            Picture(
                "The signal, layer by layer",
                "Left: the size of the signal should neither explode nor vanish. Right: at a "
                "cosine of 1, a layer can no longer tell apart the inputs, or the positions of one "
                "input. Layers are numbered from 0, as in the spec.",
                drawn(*signal),
            )
        )
        if found.depth or found.measured:
            pictures.append(
                Picture(
                    "Gradients and finite width",
                    "Left: gradients that reach the inputs grow or shrink by the same factor. "
                    "Right: how much the size of the signal differs between networks, which is "
                    "zero at infinite width. The calculation is its leading order in 1/width.",
                    drawn(*response),
                )
            )
        if found.depth and (found.depth.through_time is not None or found.depth.propagation.laws):
            pictures.append(
                Picture(
                    "Exponential, or a power?",
                    "The same curves twice, from where the blocks or steps start. An exponential "
                    "is straight on the left, and a power on the right.",
                    drawn(plot.depth_laws, found.depth),
                )
            )
        if found.calculated or found.measured:
            pictures.append(
                Picture(
                    "The kernel, calculated and sampled",
                    "Each cell is the covariance of the outputs at two inputs. If all cells are "
                    "nearly equal, the network can hardly tell the inputs apart.",
                    drawn(plot.output_kernels, found),
                )
            )
        return pictures

    def page(self) -> Page:
        """The page, which a notebook shows."""
        found = self.survey
        page = Page(
            "nnft report",
            survey_words.headline(found),
            paragraphs=survey_words.verdict(found),
            advice=survey_words.advice(found),
            facts=[*self._facts(), *(("Note", note) for note in self._notes())],
            legend=words.LEGEND,
            pictures=self._pictures(),
            footer=[words.rows_used(found)],
            tone=survey_words.tone(found),
        )
        page = with_training(page, self.training)
        left_out = [Picture(*each) for each in survey_words.left_out(found).items()]
        return replace(page, pictures=[*page.pictures, *left_out])
