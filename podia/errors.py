"""The errors that podia raises on purpose."""


class PodiaError(Exception):
    """A failure whose message says all there is to say, so it is shown without a traceback."""

    exit_code = 1


class InputError(PodiaError):
    """A mistake in a prompt, setting or file. The message names the cause and the cure."""

    exit_code = 2


class DivergedError(PodiaError):
    """A model produced numbers or images that are of no use."""
