"""The stages, in the order in which they run. Their budgets leave half a minute of ten for stopping them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..session import Session
from . import facts, probes, python, rust, speed


class Stage(NamedTuple):
    name: str
    seconds: int
    # It gets an empty folder on the drive.
    run: Callable[[Session, Path], None]
    purpose: str


HOST = Stage("host", 15, facts.examine_host, "finds the GPU, and the facts that explain skips")
STAGES = [
    Stage("facts", 45, facts.run, "nvidia-smi, PyTorch's view, and gpuferry doctor --verify"),
    Stage("probes", 80, probes.run, "asks the driver and the kernel what gpuferry takes on trust"),
    Stage("rust", 140, rust.run, "the end-to-end tests that use a GPU"),
    Stage("python", 170, python.run, "the Python tests that use a GPU"),
    Stage("speed", 135, speed.run, "transfers, loads, and the slowdown of a matrix-multiply loop"),
]
