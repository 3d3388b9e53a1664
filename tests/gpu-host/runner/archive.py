"""Where things are in the unpacked archive."""

import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PROGRAM, END_TO_END = ROOT / "bin/gpuferry", ROOT / "bin/e2e"
PROBES, BENCHES = ROOT / "tests/gpu-host/probes/main.py", ROOT / "benches/main.py"


def build() -> str:
    """The version, the commit and the cargo profile."""
    return (ROOT / "BUILD").read_text().strip()


def unpack_wheel(folder: Path) -> None:
    (wheel,) = ROOT.glob("*.whl")
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(folder)
