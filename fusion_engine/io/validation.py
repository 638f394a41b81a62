"""Checks of input files, and errors that name the file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from fusion_engine.runtime.errors import FusionEngineError, InputError

_UNSUPPORTED_PATTERN = re.compile(r"(?i)unsupported|not (yet )?(supported|implemented)")  # in a decoder's message
_URL_PATTERN = re.compile(r"\b(https?|s3|gs):/")


class UnsupportedDataError(Exception):
    """The file format cannot represent the data to be written."""


@contextmanager
def wrap_read_errors(name: object) -> Iterator[None]:
    """Convert any exception of a decoder into an `InputError` that names the file: corrupt data can raise any type."""
    try:
        yield
    except FusionEngineError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        if isinstance(error, MemoryError):
            cause = "there is not enough memory"
        elif isinstance(error, NotImplementedError | ImportError) or _UNSUPPORTED_PATTERN.search(cause):
            cause = f"it uses an unsupported feature ({cause.splitlines()[-1]})"
        elif not isinstance(error, OSError) or error.errno is None:
            cause = f"it is corrupt or truncated ({cause.splitlines()[-1]})"
        raise InputError(f"{name}: cannot be read: {cause}") from error


@contextmanager
def prefix_input_errors(location: str) -> Iterator[None]:
    """Prefix the message of an `InputError` with `location`, such as a manifest row, unless that is empty."""
    try:
        yield
    except InputError as error:
        if not location:
            raise
        raise InputError(f"{location}: {error}") from error


def check_exists(path: Path) -> None:
    """Raise `InputError` if `path` is missing or is an empty file."""
    with wrap_read_errors(path):
        if not path.exists():
            is_windows_path = not path.drive and PureWindowsPath(path).drive.endswith(":")
            hint = "; it is a Windows path, so make it relative" if is_windows_path else ""
            hint = "; URLs are not opened, so download it" if _URL_PATTERN.search(path.as_posix()) else hint
            raise InputError(f"{path}: no such file or directory{hint}")
        if path.is_file() and path.stat().st_size == 0:
            raise InputError(f"{path}: the file is empty (0 bytes)")


def list_file_errors(paths: Sequence[Path], location: str = "") -> list[str]:
    """Return the `check_exists` error message of each path that fails, prefixed with `location`."""
    messages = []
    for path in paths:
        try:
            with prefix_input_errors(location):
                check_exists(path)
        except InputError as error:
            messages.append(str(error))
    return messages


def raise_input_errors(messages: Sequence[str]) -> None:
    """Raise one `InputError` that lists all `messages`, if any, so that the user can fix them in one pass."""
    if len(messages) == 1:
        raise InputError(messages[0])
    if messages:
        raise InputError("\n  ".join([f"{len(messages)} problems:", *messages]))
