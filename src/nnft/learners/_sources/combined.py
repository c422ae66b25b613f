"""Learners made of other learners: in a chain, in a family, on a subspace or in other units."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, _memory
from nnft._pytrees import Numbers
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, Stages, accept, checked
from nnft.learners._types import FlatLabelMap, LabelMap


def evaluator(learner: Learner, black_box: bool) -> FlatLabelMap:
    """The learner as a part of another: called on the host if that is a black box, else traced."""
    return learner if black_box else Partial(_raveled, learner.f)


# What learners are built from stands in a `Partial`, where it is data to the compiled code.
def _raveled(f: LabelMap, y: Array) -> Array:
    return jnp.ravel(jnp.asarray(f(y)))


def _chained(first: FlatLabelMap, second: FlatLabelMap, y: Numbers) -> Numbers:
    return second(first(y))


def _in_turn(parts: Sequence[FlatLabelMap], y: Numbers) -> Numbers:
    predictions = [part(y) for part in parts]
    return np.concat(predictions) if isinstance(y, np.ndarray) else jnp.concat(predictions)


def _on_subspace(
    f: FlatLabelMap,
    y: Float[Numbers, " N"],
    basis: Float[Numbers, "N rank"],
    projection: Float[Numbers, "rank N"] | None,
    u: Float[Numbers, " rank"],
) -> Numbers:
    predictions = f(y + basis @ u)
    if projection is None:
        return predictions
    if len(predictions) != len(y):
        raise InputError("square=True needs a learner with one prediction for each label.")
    return projection @ predictions


def _joined(parts: Sequence[Learner], f: LabelMap) -> Learner:
    """A learner that runs all the parts, and so has the limits of each."""
    return parts[0].derived(
        f,
        black_box=any(part.black_box for part in parts),
        in_sample=all(part.in_sample for part in parts),
        highest_order=min(part.highest_order for part in parts),
    )


def distil(teacher: Learner, student: Learner) -> Learner:
    """The student, trained on the teacher's predictions: y ↦ student(teacher(y))."""
    black_box = checked(teacher, "teacher").black_box | checked(student, "student").black_box
    first, second = evaluator(teacher, black_box), evaluator(student, black_box)
    return _joined([teacher, student], Partial(_chained, first, second))


def family(
    members: Sequence[Learner],
    values: ArrayLike,
    name: str = "setting",
    *,
    together: Learner | None = None,
) -> Learner:
    """The last member, with all as its stages, so that `sure` can choose a regularisation.

    Args:
        members: Learners for the same labels, with equally many predictions.
        values: The setting of each.
        name: What the setting is called.
        together: Gives all members' predictions, one after another, in a faster way.

    Examples:
        >>> from nnft import learners
        >>> halved, kept = learners.Learner(lambda y: y / 2), learners.Learner(lambda y: y)
        >>> learners.family([halved, kept], [0.5, 1.0], "share").stages
        <2, share 0.5 to 1>
    """
    members = [checked(member, "members") for member in arguments.listed("members", members)]
    _checks.instance("name", name, str, "text")
    values = arguments.finite_copy("values", values)
    if values.shape != (len(members),):
        raise InputError(f"`values` must have one number for each of the {len(members)} members.")
    black_box = any(member.black_box for member in members)
    if together is None:
        together = _joined(members, Partial(_in_turn, [evaluator(m, black_box) for m in members]))
    stages = Stages(name, values, checked(together, "together"), members.__getitem__)
    return replace(members[-1], stages=stages)


def restrict(learner: Learner, y: ArrayLike, to: ArrayLike, *, square: bool = False) -> Learner:
    """The learner on a subspace through `y`: its labels u stand for y + B·u.

    `to` lists rows, or is the matrix B. With `square`, the predictions are projected onto the
    subspace too, which is what traces and spectra need.
    """
    y = accept(learner, "y", y)
    basis = arguments.finite_copy("to", to, arguments.LARGEST)
    if basis.ndim == 2:
        if len(basis) != len(y):
            raise InputError(f"`to` needs a row for each of the {len(y):,} labels.")
    else:
        rows = arguments.indices("to", to, len(y)).ravel()
        _memory.within_ram("The subspace", 48 * len(y) * len(rows), "Choose fewer rows in `to`")
        basis = arguments.unit_vectors(rows, len(y)).T.copy()
    if _checks.flag("square", square):
        learner.check_in_sample(len(y), len(y))
    projection = np.linalg.pinv(basis) if square else None
    f = Partial(_on_subspace, evaluator(learner, learner.black_box), y, basis, projection)
    return learner.derived(f, labels=basis.shape[1], in_sample=square)


def in_units(learner: Learner, offset: float, scale: float) -> Learner:
    """A learner for standardised labels, as one for labels offset + scale × those."""
    offset = _checks.real("offset", offset, -arguments.LARGEST, arguments.LARGEST)
    scale = arguments.positive("scale", scale)
    f, stages = evaluator(learner, checked(learner).black_box), learner.stages
    if stages is not None:
        member = stages.member
        stages = replace(
            stages,
            together=in_units(stages.together, offset, scale),
            member=lambda index: in_units(member(index), offset, scale),
        )
    return replace(
        learner,
        f=Partial(_rescaled, f, np.float64(offset), np.float64(scale)),
        stages=stages,
        explain=lambda y: learner.explain((y - offset) / scale),
    )


def _rescaled(f: FlatLabelMap, offset: Numbers, scale: Numbers, y: Numbers) -> Numbers:
    return offset + scale * f((y - offset) / scale)
