"""The `gpuferry` command."""

import signal
import sys

from . import _native
from ._client import own_command


def main() -> int:
    """Runs the command line and returns its exit status."""
    # Python's SIGINT handler only sets a flag, which the native command never checks.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv, own_command())


if __name__ == "__main__":
    sys.exit(main())
