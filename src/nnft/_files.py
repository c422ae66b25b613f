"""Writing files so that a failure leaves what was there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nnft.errors import FileError, InputError

PathLike = str | os.PathLike[str]


def checked_path(name: str, value: object) -> Path:
    """`value` as the path of a file to write."""
    if not isinstance(value, str | os.PathLike) or os.path.isdir(value) or not str(value):  # noqa: PTH112
        raise InputError(f"`{name}` must be the name of a file, but got {value!r}.")
    return Path(value)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(
            f"{path} cannot be written: {error.strerror or error}. Nothing there was "
            "overwritten. Check the folder and its free space, or choose another."
        ) from None


@contextmanager
def claiming(path: Path) -> Iterator[bool]:
    """Whether `path` is this block's alone. The claim ends with its process, however that ends."""
    target = path.resolve()
    lock = target.with_name(f".{target.name[:200]}.lock")
    with ExitStack() as stack:
        claimed = True
        try:
            import fcntl

            file = stack.enter_context(lock.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last owner may have removed the file between those two steps.
            claimed = lock.exists() and os.path.samestat(lock.stat(), os.fstat(file.fileno()))
        except BlockingIOError:
            claimed = False
        except (ImportError, OSError):  # no locks on this system, or a folder that is read-only
            pass
        if claimed:
            stack.callback(_remove, lock)
        yield claimed


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole and on the disk."""
    with writing(path):
        target = path.resolve()  # a link keeps pointing to the result
        partial = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.part")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
