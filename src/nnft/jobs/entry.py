"""Where a long job starts: its `executor` and `checkpoint` keywords become the scope."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from nnft import _checks, _files
from nnft.jobs.checkpoints.checkpoint import Checkpoint
from nnft.jobs.checkpoints.fingerprint import fingerprint
from nnft.jobs.edits import watching_edits
from nnft.jobs.scope import Executor, current, device_kind, entered
from nnft.jobs.user_code import code_fingerprint

F = TypeVar("F", bound=Callable[..., object])

_EXTENDING = ("samples", "rtol", "atol", "max_samples")


@contextmanager
def using(executor: Executor) -> Iterator[None]:
    """Run every job inside this block on `executor`, as if each had been given it."""
    if executor is None or executor is current().executor:
        yield
        return
    from nnft.jobs.executors.connect import connect  # and with it cloudpickle

    with connect(executor) as remote, entered(current()._replace(executor=executor, remote=remote)):
        yield


def long_job(*may_change: str, pure: str = _checks.PURE_CALLS) -> Callable[[F], F]:
    """Make a function's `executor` and `checkpoint` keywords apply to all that it runs.

    A checkpoint is refused unless the other arguments equal those it was made with. Exempt are
    `samples`, `rtol`, `atol`, `max_samples` and the names in `may_change`. Traced arguments are
    refused, with a pointer to the calls in `pure`.
    """
    exempt = {"executor", "checkpoint", *_EXTENDING, *may_change}

    def decorate(function: F) -> F:
        # Kept out of `job`'s closure, which is in the fingerprint of a job that calls it.
        vars(function)["pure_calls"] = pure

        @wraps(function)
        def job(*args: Any, **keywords: Any) -> Any:
            executor, path = keywords.pop("executor", None), keywords.pop("checkpoint", None)
            _checks.concrete(
                f"{function.__name__}(…)", (args, keywords), vars(function)["pure_calls"]
            )
            with watching_edits(function, args, keywords), using(executor), ExitStack() as stack:
                if (remote := current().remote) is not None:
                    stack.callback(remote.release)
                if path is not None:
                    path = _files.checked_path("checkpoint", path)
                    given = _defining_arguments(function, args, keywords, exempt)
                    checkpoint = stack.enter_context(_checkpoint(path, function.__name__, given))
                    stack.enter_context(entered(current()._replace(checkpoint=checkpoint)))
                return function(*args, **keywords)

        return cast(F, job)

    return decorate


def _defining_arguments(
    function: Callable[..., object],
    args: tuple[object, ...],
    keywords: dict[str, object],
    exempt: set[str],
) -> dict[str, tuple[object, str]]:
    """Values and fingerprints. Defaults are left out, so that a new keyword spoils no file."""
    signature, given = inspect.signature(function), {}
    for name, value in signature.bind(*args, **keywords).arguments.items():
        parameter = signature.parameters[name]
        named = value if parameter.kind is parameter.VAR_KEYWORD else {name: value}
        for key in named.keys() - exempt:
            if (mark := fingerprint(named[key])) != fingerprint(parameter.default):
                given["the object itself" if key == "self" else f"`{key}`"] = named[key], mark
    return given


def _checkpoint(path: Path, job: str, given: dict[str, tuple[object, str]]) -> Checkpoint:
    arguments = {name: mark for name, (_, mark) in given.items()}
    arguments["the kind of device"] = device_kind()  # it sets the random stream

    def code() -> dict[str, str]:
        marks = {name: code_fingerprint(value) for name, (value, _) in given.items()}
        return {name: mark for name, mark in marks.items() if mark is not None}

    shown = {name: getattr(type(value), "stands_for", name) for name, (value, _) in given.items()}
    return Checkpoint(path, job, arguments, code, shown)
