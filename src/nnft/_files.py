"""Writing files so that a failure leaves what was there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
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
