"""Runs the probes, and prints one JSON object for each: main.py DIRECTORY [NAME...]

DIRECTORY is on the drive of interest. An object has the probe's `name` and `question`, its `answer`,
a `status` of "answered", "skipped" or "failed", and a `detail` that says why there is no answer, or
what the libraries printed. The exit status is 1 if a probe failed, whatever the answers are.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The probes are imported as a package, so that none of their names can hide another library's.
    sys.path[:] = [*sys.path[1:], str(Path(__file__).resolve().parents[1])]
    from probes.runner import main

    sys.exit(main(sys.argv[1:], __doc__))
