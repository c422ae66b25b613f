"""The saved state of one long job, in sections for the runs that it is made of."""

import glob
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from nnft.errors import CheckpointError
from nnft.sampling import _checkpoint_file

SAVE_SECONDS = 1.0
_WORK_PER_SAVE = 20  # so that saving takes at most 5% of the time
_STOPS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Section:
    """One run's part of a checkpoint. Change `state` only inside `changing`."""

    def __init__(self, checkpoint: "Checkpoint | None" = None, name: str = "") -> None:
        self.checkpoint, self.name, self.kept = checkpoint, name, checkpoint is not None
        self.state: dict[str, Any] = checkpoint.sections.setdefault(name, {}) if checkpoint else {}

    def changing(self, save: bool = False) -> AbstractContextManager[None]:
        """A change that no interrupt can split. It reaches the file within seconds, or at once."""
        return self.checkpoint.changing(save) if self.checkpoint else nullcontext()

    def refusal(self, cause: str, remedy: str) -> CheckpointError:
        assert self.checkpoint is not None
        return _checkpoint_file.refusal(self.checkpoint.path, cause, remedy)


class Checkpoint:
    """Saves from time to time, and on leaving its block for whatever reason."""

    def __init__(self, path: Path, job: str, arguments: dict[str, str]) -> None:
        self.path, self._job, self._arguments = path, job, arguments
        self.sections: dict[str, dict[str, Any]] = {}
        self.before_saving: list[Callable[[], None]] = []
        self._opened: Counter[str] = Counter()
        self._changing, self._unsaved, self._due = False, False, 0.0
        self._stop: int | None = None
        self._handlers: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        if self.path.exists():
            self._load()
            for stale in self.path.parent.glob(f".{glob.escape(self.path.name)}.????????.part"):
                stale.unlink(missing_ok=True)  # from a run that was killed while saving
        else:
            self._save()  # fail now, and not after hours, if the place is unwritable
        self._due = time.monotonic() + SAVE_SECONDS
        if threading.current_thread() is threading.main_thread():
            usual = [n for n, handler in _STOPS.items() if signal.getsignal(n) == handler]
            self._handlers = {n: signal.signal(n, self._on_signal) for n in usual}
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._unsaved:
                with self.changing(save=True):
                    pass
            elif not any(self.sections.values()):  # so that a mistyped argument can be corrected
                self.path.unlink(missing_ok=True)
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def section(self, mark: str) -> Section:
        self._opened[mark] += 1
        return Section(self, f"{mark}-{self._opened[mark]}")

    @contextmanager
    def changing(self, save: bool) -> Iterator[None]:
        self._changing = True
        try:
            self._unsaved = False  # a change that fails halfway must never be saved
            yield
            self._unsaved = True
            if save or time.monotonic() >= self._due:
                self._save()
        finally:
            self._changing = False
        if (stop := self._stop) is not None:
            self._stop = None
            self._on_signal(stop)

    def _on_signal(self, number: int, frame: object = None) -> None:
        if self._changing:
            self._stop = number
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _save(self) -> None:
        start, self._unsaved = time.monotonic(), False
        for prepare in self.before_saving:
            prepare()
        started = {name: state for name, state in self.sections.items() if state}
        content = {"job": self._job, "arguments": self._arguments, "sections": started}
        _checkpoint_file.write(self.path, content)
        now = time.monotonic()
        self._due = now + max(SAVE_SECONDS, _WORK_PER_SAVE * (now - start))

    def _load(self) -> None:
        content = _checkpoint_file.read(self.path)
        theirs, ours = content["arguments"], self._arguments
        differing = sorted(n for n in theirs | ours if theirs.get(n) != ours.get(n))
        if content["job"] != self._job:
            cause = f"was made by `{content['job']}`, not by `{self._job}`"
        elif differing:
            cause = f"was made by another job, which differs in {', '.join(differing)}"
        else:
            self.sections = content["sections"]
            return
        raise _checkpoint_file.refusal(self.path, cause, "Repeat that call to continue it")
