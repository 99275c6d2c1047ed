"""The ways in which a command ends early on purpose."""


class UserError(Exception):
    """A mistake in the input or the settings. The message names the cause and the fix."""


class DivergedError(Exception):
    """Training met too many non-finite gradients in a row to go on."""


class StoppedError(Exception):
    """A signal stopped the work, and the same command carries on from there."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our messages."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
