"""How one of several ranks ends."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def skipping_finalisation() -> Iterator[None]:
    """A rank will exit with the status of this block, before Python finalises.

    torch keeps references to a destroyed process group, so gloo's threads live on. One that frees
    a tensor while Python finalises aborts the process, and a finished run would count as failed.
    Exit handlers that are registered within the block still run.
    """
    status = 1

    def end() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # its reader may have gone
                stream.flush()
        os._exit(status)

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        atexit.register(end)
    try:
        yield
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    status = 0
