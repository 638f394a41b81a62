"""Errors that users can act on. Each message names the file and the cause."""


class FusionEngineError(Exception):
    """Base class of the errors that are shown to the user as a message, without a traceback.

    Examples
    --------
    >>> import fusion_engine as fe
    >>> try:
    ...     fe.segment("missing.nii.gz", "missing.csv")
    ... except fe.FusionEngineError as error:
    ...     print(type(error).__name__)
    InputError
    """


class InputError(FusionEngineError, ValueError):
    """An input file or array is invalid or unsupported.

    Examples
    --------
    >>> import fusion_engine as fe
    >>> try:
    ...     fe.KernelBoost.load("missing.model")
    ... except fe.InputError as error:
    ...     print(error)
    missing.model: no such file or directory
    """


class UsageError(FusionEngineError, ValueError):
    """The arguments are invalid: for example an unknown method, or conflicting options.

    Examples
    --------
    >>> import fusion_engine as fe
    >>> try:
    ...     fe.segment("target.nii.gz", "atlases.csv", cine="backwards")
    ... except fe.UsageError as error:
    ...     print(error)
    cine must be one of direct, propagate, got 'backwards'
    """


class OutputError(FusionEngineError, OSError):
    """A result cannot be written, or would overwrite a protected file.

    Examples
    --------
    >>> import fusion_engine as fe
    >>> issubclass(fe.OutputError, OSError)
    True
    """


class Cancelled(BaseException):
    """The work was interrupted or cancelled. Like `KeyboardInterrupt`, it bypasses `except Exception`."""


def format_memory_error(error: MemoryError) -> str:
    return "there is not enough memory" + (f" ({error})" if str(error) else "")
