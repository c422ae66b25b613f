"""The report on a network that is no MLP."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nnft import nn
from nnft._display import Code, Facts, Note, Part, wrap
from nnft.nn._layers.pointwise import Pointwise
from nnft.report._networks import words
from nnft.report._networks.training import training_parts, training_record, with_training
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, drawn, strict_json
from nnft.sampling import Estimate
from nnft.theory._studies.diagnosis import STRONGLY_COUPLED
from nnft.theory._studies.survey import Survey
from nnft.theory._training.result import Training

# Conventions, which docs/report.md lists.
_TOLERATED_FACTOR = 100
_COLLAPSED_COSINE = 0.999
_NO_PHASE = (
    "These, with depth scales and the flows of couplings, belong to one Gaussian dense layer "
    "that repeats, which this network is not. `theory.gaussian_limit` measures how it changes "
    "with width and depth."
)


class _BeforeReadOut(NamedTuple):
    """The numbers that are judged. They are measured if they can be, and else calculated."""

    variance_growth: Estimate | float
    correlation: Estimate | float
    gradient_gain: Estimate | None
    u: Estimate | None


class _Fault(NamedTuple):
    symptom: str
    remedy: str


def _before_read_out(found: Survey) -> _BeforeReadOut:
    measured = found.measured
    profile = measured.profile if measured else found.calculated
    assert profile is not None  # `survey` refuses a network for which it has neither
    has_read_out = found.net.readout is not None and len(profile.variance) > 1
    layer = -2 if has_read_out else -1
    return _BeforeReadOut(
        variance_growth=profile.variance[layer] / found.data_mean_square,
        correlation=profile.correlation[layer],
        gradient_gain=measured.gain[layer] if measured else None,
        u=measured.u[layer] if measured else None,
    )


def _faults(found: Survey) -> list[_Fault]:
    signal = _before_read_out(found)
    growth, gain = _value(signal.variance_growth), signal.gradient_gain
    shrink = "Lower sigma_w, scale residual branches by 1/√blocks, or add layer norms."
    faults = []
    if growth > _TOLERATED_FACTOR:
        faults.append(_Fault("the signal explodes", shrink))
    if growth < 1 / _TOLERATED_FACTOR**2:
        faults.append(_Fault("the signal vanishes", "Raise sigma_w, or add layer norms."))
    if gain is not None and gain.value > _TOLERATED_FACTOR * max(growth, 1):
        faults.append(_Fault("gradients explode", shrink))
    if _value(signal.correlation) > _COLLAPSED_COSINE:
        remedy = "Lower sigma_b, raise sigma_w, centre the data, or add residual connections."
        faults.append(_Fault("different inputs end up alike", remedy))
    if signal.u is not None and signal.u.value > STRONGLY_COUPLED:
        faults.append(_Fault("single networks differ widely", "Widen the layers, or use fewer."))
    return faults


def _value(number: Estimate | float) -> float:
    return float(number.value if isinstance(number, Estimate) else number)


def _layer_counts(net: nn.Sequential) -> str:
    """How many layers of each class there are, with activations under their own names."""
    layers = (layer.activation if isinstance(layer, Pointwise) else layer for layer in net.walk())
    counts = Counter(type(layer).__name__ for layer in layers if not isinstance(layer, nn.Scale))
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _pictures(found: Survey) -> list[Picture]:
    from nnft import plot

    pictures = [
        Picture(
            "The signal, layer by layer",
            "Left: the size of the signal should neither explode nor vanish. Right: at a cosine "
            "of 1, a layer can no longer tell the inputs apart. Layers are numbered from 0, as in "
            "the spec.",
            drawn(plot.layer_signal, found),
        )
    ]
    if found.measured:
        pictures.append(
            Picture(
                "Gradients and finite width",
                "Left: gradients that reach the inputs grow or shrink by the same factor. Right: "
                "how much the size of the signal differs between networks, which is zero at "
                "infinite width.",
                drawn(plot.layer_response, found),
            )
        )
    pictures.append(
        Picture(
            "The kernel, calculated and sampled",
            "Each cell is the covariance of the outputs at two inputs. If all cells are nearly "
            "equal, the network can hardly tell the inputs apart.",
            drawn(plot.output_kernels, found),
        )
    )
    return pictures


@dataclass(frozen=True, repr=False)
class SurveyReport(Paged):
    """A `Report` for any network: what it does to the data, without a phase."""

    survey: Survey
    source: str = "given"
    notes: Sequence[str] = field(default_factory=list)
    training: Training | None = None

    def _headline(self) -> str:
        symptoms = " and ".join(fault.symptom for fault in _faults(self.survey))
        return f"{symptoms.capitalize() or 'The signal reaches the output'}."

    def _facts(self) -> list[tuple[str, str]]:
        found = self.survey
        growth, correlation, gain, u = _before_read_out(found)
        shape = " × ".join(map(str, found.data_shape[1:]))
        facts = [
            ("Network", _layer_counts(found.net)),
            ("Inputs", f"{self.source}: {found.data_shape[0]:,} of shape {shape}"),
        ]
        for name, value, meaning in (
            ("Signal", growth, "times the data's mean square, before the read-out"),
            ("Cosine", correlation, "between different inputs there"),
            ("Gradient gain", gain, "times the squared gradient, from there to the inputs"),
            ("Interaction u", u, "is the relative variance of the signal's size between networks"),
        ):
            if value is not None:
                shown = words.number(value) if isinstance(value, float) else value
                facts.append((name, f"{shown} {meaning}"))
        return facts

    def _left_out(self) -> dict[str, str]:
        titles = {"calculated": "Infinite-width theory", "measured": "Sampled networks"}
        missing = {titles[part]: reason for part, reason in self.survey.missing.items()}
        return missing | {"Phase and critical values": _NO_PHASE}

    def _advice(self) -> list[str]:
        return list(dict.fromkeys(fault.remedy for fault in _faults(self.survey)))

    def _parts(self) -> list[Part]:
        # `Code` is printed as it is: the headline stays on one line, however many faults it names.
        parts: list[Part] = [Code(self._headline()), Facts(self._facts())]
        if advice := self._advice():
            parts.append(words.what_to_change(advice))
        parts += training_parts(self.training)
        for title, reason in self._left_out().items():
            parts.append(Code(wrap(f"{title}. {reason}", "Left out: ")))
        return [*parts, *map(Note, self.notes)]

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
                **_before_read_out(found)._asdict(),
                "first_layer": found.first,
                "calculated": calculated,
                "measured": measured,
                "left_out": self._left_out(),
                "data": {"source": self.source, "shape": found.data_shape, "rows_used": found.rows},
                "verdict": [self._headline()],
                "advice": self._advice(),
                "notes": self.notes,
                "seed": found.seed,
                "training": self.training and training_record(self.training),
            }
        )

    def page(self) -> Page:
        """The page, which a notebook shows."""
        found = self.survey
        page = Page(
            "nnft report",
            self._headline(),
            advice=self._advice(),
            facts=[*self._facts(), *(("Note", note) for note in self.notes)],
            legend=words.LEGEND,
            pictures=_pictures(found),
            footer=[words.rows_used(found)],
            tone="unstable" if _faults(found) else "critical",
        )
        page = with_training(page, self.training)
        left_out = [Picture(title, reason) for title, reason in self._left_out().items()]
        return replace(page, pictures=[*page.pictures, *left_out])
