"""Import the optional dependencies on first use, and name the extra that installs a missing one."""

import importlib
from types import ModuleType

from fusion_engine.runtime.errors import UsageError


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import `module_name`, which the extra `extra` installs. `purpose` starts the message: "reading a.czi"."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the `{extra}` extra ({error}); install it in a clone of fusion-engine with "
            f'`python -m pip install --only-binary :all: ".[{extra}]"`, or add ".[{extra}]" to `uv tool install`'
        ) from error
