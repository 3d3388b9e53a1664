"""`python -m gpuferry`."""

import sys

from _gpuferry_command import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
