"""The `gpuferry` command. It is outside the package, whose imports would delay its start."""

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def own_command() -> list[str]:
    """The command that runs this copy of gpuferry. It needs nothing from `site`."""
    return [sys.executable, "-S", os.path.abspath(__file__)]


def main() -> int:
    """Runs the command line and returns its exit status."""
    native: Any = sys.modules.get("gpuferry._native")
    if native is None:
        spec: Any = PathFinder.find_spec(
            "gpuferry._native", [os.path.join(os.path.dirname(__file__), "gpuferry")]
        )
        spec.loader.exec_module(native := spec.loader.create_module(spec))
    return int(native.run_command(sys.argv, own_command()))


if __name__ == "__main__":
    sys.exit(main())
