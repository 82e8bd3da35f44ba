"""The command line. Results go to stdout and progress to stderr."""

import ctypes
import errno
import io
import logging
import platform
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from podia.cli import adapting, cgnerf, generators, studies, upkeep  # noqa: F401  (each adds its commands)
from podia.cli.options import app
from podia.errors import InputError, PodiaError


class StderrHandler(logging.Handler):
    """Looks stderr up for each line, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and a CPU spends a third of a render getting them again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(mmap_threshold, 2**28)
        mallopt(trim_threshold, 2**30)


def main(arguments: Sequence[str] | None = None) -> int:
    _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a prompt that the terminal cannot show must not fail a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = StderrHandler()
    handler.addFilter(logging.Filter("podia"))  # Prefect's own log goes to its UI
    logging.basicConfig(format="%(message)s", handlers=[handler])
    try:
        app(arguments, print_error=False, exit_on_error=False)
    except (PodiaError, CycloptsError) as error:
        print(f"podia: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, PodiaError) else InputError.exit_code
    except OSError as error:
        if not error.filename and error.errno != errno.ENOSPC:
            raise
        print(f"podia: Cannot use {error.filename or 'the disk'}: {error.strerror}.", file=sys.stderr)
        return PodiaError.exit_code
    return 0
