"""What every benchmark script shares: a command line, scratch folders, running programs and building."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def command_line(description: str | None, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="a directory on the drive to measure")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def scratch(folder: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=folder.resolve())


def describe(values: Sequence[float], unit: float = 1e9) -> str:
    """The median and the range."""
    return f"{statistics.median(values) / unit:.2f} ({min(values) / unit:.2f} to {max(values) / unit:.2f})"


def run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def build() -> Path:
    """Builds the release programs and the C library, and returns their directory."""
    packages = "--package=gpuferry", "--package=gpuferry-c"
    run(["cargo", "build", "--locked", "--release", *packages, "--lib", "--bins", "--examples"])
    metadata = json.loads(run(["cargo", "metadata", "--no-deps", "--format-version=1"]))
    return Path(metadata["target_directory"]) / "release"
