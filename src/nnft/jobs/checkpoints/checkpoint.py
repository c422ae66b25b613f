"""The saved state of one long job, in sections for the runs that it is made of."""

import glob
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from nnft.errors import CheckpointError
from nnft.jobs.checkpoints import archive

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
        return archive.refusal(self.checkpoint.path, cause, remedy)


class Checkpoint:
    """Saves from time to time, and on leaving its block for whatever reason.

    `arguments` holds a fingerprint of each, and `code()` one of the user's code in each, with all
    that it reads. Running may change that, if the code keeps a count or a cache, so the file
    knows the code both as a run found it and as it left it. A refusal calls an argument by its
    name in `shown`, since a caller may have packed several of the user's into one.
    """

    def __init__(
        self,
        path: Path,
        job: str,
        arguments: dict[str, str],
        code: Callable[[], dict[str, str]],
        shown: dict[str, str],
    ) -> None:
        self.path, self._job, self._arguments, self._code = path, job, arguments, code
        self._known_code, self._shown = [code()], shown
        self.sections: dict[str, dict[str, Any]] = {}
        self.before_saving: list[Callable[[], None]] = []
        self._opened: Counter[str] = Counter()
        self._changing, self._unsaved, self._whole, self._due = False, False, True, 0.0
        self._stop: int | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(archive.exclusively(self.path))
            if self.path.exists():
                self._load()
                pattern = f".{glob.escape(self.path.name)}.????????.part"
                for stale in self.path.parent.glob(pattern):
                    stale.unlink(missing_ok=True)  # from a run that was killed while saving
            else:
                self._save()  # fail now, and not after hours, if the place is unwritable
            self._due = time.monotonic() + SAVE_SECONDS
            if threading.current_thread() is threading.main_thread():
                for number, usual in _STOPS.items():
                    if signal.getsignal(number) == usual:
                        signal.signal(number, self._on_signal)
                        stack.callback(signal.signal, number, usual)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            if not any(self.sections.values()):  # so that a mistyped argument can be corrected
                self.path.unlink(missing_ok=True)
            elif self._whole:
                if (code := self._code()) not in self._known_code:
                    self._known_code.append(code)
                    self._unsaved = True
                if self._unsaved:
                    with self.changing(save=True):
                        pass

    def section(self, mark: str) -> Section:
        self._opened[mark] += 1
        return Section(self, f"{mark}-{self._opened[mark]}")

    @contextmanager
    def changing(self, save: bool) -> Iterator[None]:
        self._changing = True
        try:
            self._whole = False  # a change that fails halfway must never be saved
            yield
            self._whole = self._unsaved = True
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
        archive.write(self.path, content | {"code": self._known_code})
        now = time.monotonic()
        self._due = now + max(SAVE_SECONDS, _WORK_PER_SAVE * (now - start))

    def _load(self) -> None:
        content = archive.read(self.path)
        differing = _differing(content["arguments"], self._arguments)
        known_code = content["code"] or self._known_code  # the first release recorded none
        edited = min((_differing(code, self._known_code[0]) for code in known_code), key=len)
        if content["job"] != self._job:
            cause = f"was made by `{content['job']}`, not by `{self._job}`"
        elif differing:
            cause = f"was made by another job, which differs in {self._listed(differing)}"
        elif edited:
            cause = f"was made before an edit of the code or data behind {self._listed(edited)}"
        else:
            self.sections, self._known_code = content["sections"], known_code
            self._unsaved = bool(known_code[0]) and not content["code"]
            return
        raise archive.refusal(self.path, cause, "Repeat that call to continue it")

    def _listed(self, arguments: list[str]) -> str:
        return ", ".join(self._shown.get(name, name) for name in arguments)


def _differing(theirs: dict[str, str], ours: dict[str, str]) -> list[str]:
    return sorted(name for name in theirs | ours if theirs.get(name) != ours.get(name))
