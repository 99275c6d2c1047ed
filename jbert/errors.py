"""The ways in which a command ends early on purpose."""

from collections.abc import Iterator

EXIT_FAILED, EXIT_USER_ERROR = 1, 2
EXIT_RUN_AGAIN = 75  # EX_TEMPFAIL

_LONGEST_CHAIN = 20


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


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def message_and_status(error: BaseException) -> tuple[str, int] | None:
    """The message and exit status for an error that needs no traceback."""
    # Libraries wrap it in errors of their own.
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
    """A library's error, cut to fit inside one of our messages."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
