"""Black boxes, and learners made of other learners."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, Stages


def from_function(f: Callable[[np.ndarray], ArrayLike], labels: int | None = None) -> Learner:
    """Any function of the labels, such as a PyTorch training loop. It must fix its own seeds."""
    return Learner(f, labels, black_box=True)


def from_sklearn(estimator: Any, X: Any, *, at: Any = None, seed: int = 0) -> Learner:
    """Fit a clone of a regressor to each set of labels. Unset random states become `seed`."""
    from sklearn.base import clone, is_classifier

    if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")) or is_classifier(
        estimator
    ):
        raise InputError("`estimator` must be a scikit-learn regressor: labels vary continuously.")
    template, seed = clone(estimator), _checks.integer("seed", seed, 0, 2**32 - 1)
    settings = template.get_params()
    unset = [k for k, value in settings.items() if k.endswith("random_state") and value is None]
    template.set_params(**dict.fromkeys(unset, seed))

    def fit(y: np.ndarray) -> np.ndarray:
        return clone(template).fit(X, y).predict(X if at is None else at)

    return Learner(fit, np.shape(X)[0], black_box=True, in_sample=at is None)


def evaluator(learner: Learner, black_box: bool) -> Callable[[Any], Any]:
    """The learner as a part of another, which may be a black box."""
    return learner if black_box else lambda y: jnp.ravel(learner.f(y))


def _joined(parts: Sequence[Learner], f: Callable[[Any], Any]) -> Learner:
    return parts[0].derived(
        f,
        black_box=any(part.black_box for part in parts),
        in_sample=all(part.in_sample for part in parts),
        highest_order=min(part.highest_order for part in parts),
    )


def distil(teacher: Learner, student: Learner) -> Learner:
    """The student, trained on the teacher's predictions."""
    black_box = teacher.black_box or student.black_box
    first, second = evaluator(teacher, black_box), evaluator(student, black_box)
    return _joined([teacher, student], lambda y: second(first(y)))


def family(
    members: Sequence[Learner],
    values: ArrayLike,
    name: str = "setting",
    *,
    together: Learner | None = None,
) -> Learner:
    """The last member, with all as its stages, so that `sure` can choose a regularisation.

    `together` may give all members' predictions, one after another, in a faster way.
    """
    members = list(members)
    values = arguments.finite("values", values)
    if values.shape != (len(members),):
        raise InputError(f"`values` must have one number for each of the {len(members)} members.")
    black_box = any(member.black_box for member in members)
    parts, join = [evaluator(m, black_box) for m in members], np if black_box else jnp
    together = together or _joined(members, lambda y: join.concatenate([part(y) for part in parts]))
    return replace(members[-1], stages=Stages(name, values, together, members.__getitem__))


def restrict(learner: Learner, y: ArrayLike, to: ArrayLike, *, square: bool = False) -> Learner:
    """The learner on a subspace through `y`: its labels u stand for y + B·u.

    `to` lists rows, or is the matrix B. With `square`, the predictions are projected onto the
    subspace too, which is what traces and spectra need.
    """
    y = learner.accept("y", y)
    if np.ndim(to) == 2:
        basis = arguments.finite("to", to)
        if len(basis) != len(y):
            raise InputError(f"`to` needs a row for each of the {len(y):,} labels.")
    else:
        basis = 1.0 * (np.arange(len(y))[:, None] == arguments.indices("to", to, len(y)))
    f, projection = evaluator(learner, learner.black_box), np.linalg.pinv(basis)

    def restricted(u: Any) -> Any:
        predictions = f(y + basis @ u)
        if square:
            learner.check_in_sample(len(y), len(predictions))
        return projection @ predictions if square else predictions

    return learner.derived(restricted, labels=basis.shape[1], in_sample=square)


def in_units(learner: Learner, offset: float, scale: float) -> Learner:
    """A learner for standardised labels, as one for labels offset + scale × those."""
    offset, scale = _checks.real("offset", offset), arguments.positive("scale", scale)
    f, stages = evaluator(learner, learner.black_box), learner.stages
    if stages is not None:
        member = stages.member
        stages = replace(
            stages,
            together=in_units(stages.together, offset, scale),
            member=lambda index: in_units(member(index), offset, scale),
        )
    return replace(
        learner,
        f=lambda y: offset + scale * f((y - offset) / scale),
        stages=stages,
        explain=lambda y: learner.explain((y - offset) / scale),
    )
