"""Noticing that a user's code was edited, since JAX knows a function only by its address."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from nnft.jobs.checkpoints.fingerprint import StandIn
from nnft.jobs.devices import make_room_to_compile
from nnft.jobs.user_code import is_users_function, state_of, users_code

_states: dict[int, str] = {}
"""What each function, class and object read when it last ran, by its address."""
_edits = 0
_call: ContextVar[object] = ContextVar("nnft call", default=None)


def notice_edits(*values: object) -> None:
    """Drop compiled code if the user's code in these values has changed since it last ran."""
    _notice(_watched(values))


@contextmanager
def watching_edits(job: object, *arguments: object) -> Iterator[None]:
    """`notice_edits`, where what the code changes by running, such as a count, is no edit."""
    _notice(pieces := _watched(arguments))
    token = _call.set(None if is_users_function(job) else object())
    try:
        yield
    finally:
        _call.reset(token)
        _states.update((id(piece), state_of(piece)) for piece in pieces if id(piece) in _states)


def call_in_hand() -> object:
    """A mark of the call to nnft that is running, during which nobody edits; None outside one."""
    return _call.get()


def edits_noticed() -> int:
    """How many there have been. It belongs in the key of any cache of what users' code gave."""
    return _edits


def _watched(values: object) -> list[object]:
    return [piece for piece in users_code(values) if not isinstance(piece, StandIn)]


def _notice(pieces: list[object]) -> None:
    global _edits
    new = edited = False
    for piece in pieces:
        state = state_of(piece)
        if id(piece) not in _states:
            try:
                weakref.finalize(piece, _states.pop, id(piece), None)
            except TypeError:  # it has slots, and no weak references
                continue
            new = True
        edited |= _states.get(id(piece), state) != state
        _states[id(piece)] = state
    if edited:
        _edits += 1
        jax.clear_caches()
    elif new:
        make_room_to_compile()
