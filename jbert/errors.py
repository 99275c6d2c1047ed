"""The ways in which a command ends early on purpose."""

import importlib.util
from collections.abc import Iterator
from types import ModuleType

EXIT_FAILED, EXIT_USER_ERROR = 1, 2
EXIT_RUN_AGAIN = 75  # EX_TEMPFAIL

_LONGEST_CHAIN = 20
_NO_ARM_WHEEL = {"pycld2": "pycld2", "pytrec_eval": "pytrec-eval-terrier"}  # from a module to its package


class UserError(Exception):
    """A mistake in the input or the settings. The message names the cause and the fix."""


class DivergedError(Exception):
    """Training met too many non-finite gradients in a row to go on."""


class CheckFailedError(Exception):
    """A check of the hardware did not pass."""


class StoppedError(Exception):
    """A signal or a missing host stopped the work, and the same command carries on from there."""


class ServiceError(StoppedError):
    """Storage or the hub has been failing for longer than jbert waits, in a way that is likely to pass."""

    def __init__(self, service: str, error: BaseException) -> None:
        super().__init__(f"{service} is not answering ({first_line(error)}). Run the same command again in a while.")


def require_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import and return a module that an extra installs, or raise a UserError that says how to get the extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise _missing_extra(module, extra, purpose) from None


def check_extra(module: str, extra: str, purpose: str) -> None:
    """Raise the same error as `require_extra` if a top-level module is missing, without importing it."""
    if not importlib.util.find_spec(module):
        raise _missing_extra(module, extra, purpose)


def _missing_extra(module: str, extra: str, purpose: str) -> UserError:
    advice = f"In jbert's checkout, run `uv sync --extra {extra}` or `pip install '.[{extra}]'`."
    if package := _NO_ARM_WHEEL.get(module):
        advice += f" On Linux for Arm, also run `uv pip install {package}`, which needs a C++ compiler."
    return UserError(f"{purpose} needs the `{extra}` extra. {advice}")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then those that it was raised from."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def message_and_status(error: BaseException) -> tuple[str, int] | None:
    """Return the message and exit status for an error that needs no traceback, and None for any other."""
    # Libraries wrap a ServiceError in their errors, so look through the whole chain.
    if outage := next((cause for cause in causes(error) if isinstance(cause, ServiceError)), None):
        return str(outage), EXIT_RUN_AGAIN
    if isinstance(error, UserError | DivergedError | CheckFailedError):
        return f"error: {error}", EXIT_USER_ERROR if isinstance(error, UserError) else EXIT_FAILED
    if isinstance(error, BrokenPipeError):
        return "error: The reader of the output has closed it. For all of it, send it to a file.", EXIT_USER_ERROR
    if isinstance(error, OSError):
        return f"error: {error}. Check the path, its permissions and the free space.", EXIT_USER_ERROR
    if isinstance(error, StoppedError | KeyboardInterrupt):
        return str(error) or "Interrupted. The same command resumes.", EXIT_RUN_AGAIN
    return None


def first_line(error: BaseException) -> str:
    """Return the start of a library's error message, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
