"""What the host is, in its own words and in gpuferry's."""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from .. import archive
from ..host import Host
from ..session import Session

# It also shows that the wheel loads, and that PyTorch can use the GPU.
ASK_PYTORCH = """
import gpuferry, torch
assert torch.arange(4).cuda().cpu().tolist() == [0, 1, 2, 3], "PyTorch's own copy changed the bytes"
print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name(0)}, with {gpuferry.__file__}")
"""
# Their output is kept, and not judged.
NVIDIA_SMI = {"nvidia-smi": [], "topology": ["topo", "--matrix"]}


def examine_host(session: Session, scratch: Path) -> None:
    command = session.commands.run("facts", [sys.executable, "-m", "runner.host", scratch], scratch)
    if command.status != 0:
        return session.fail("host", command.complaint())
    session.host = host = Host(**json.loads(command.output.text().splitlines()[-1]))
    session.results.record["host"] = asdict(host)
    if host.gpus:
        session.passed("GPU", ", ".join(host.gpus))
    else:
        remedy = "install NVIDIA's driver, and give this user or container a GPU"
        session.fail("GPU", f"No GPU is visible ({host.driver}), so nothing would be proved; {remedy}.")


def doctor(session: Session, scratch: Path) -> None:
    command = session.commands.run(
        "doctor", [archive.PROGRAM, "doctor", "--verify", "--json", scratch], scratch
    )
    report = json.loads(command.output.text() or "{}")
    for finding in report.get("findings", []):
        add = session.fail if finding["level"] == "failure" else session.passed
        detail = "; ".join(filter(None, [finding["message"], finding["remedy"]]))
        add(f"doctor: {finding['check']}", detail, level=finding["level"])
    session.check_status(command)


def run(session: Session, scratch: Path) -> None:
    doctor(session, scratch)
    command = session.commands.run("pytorch", [sys.executable, "-c", ASK_PYTORCH], scratch)
    if command.status == 0:
        session.passed("PyTorch", command.output.text().strip())
    else:
        session.fail("PyTorch", command.complaint())
    if shutil.which("nvidia-smi"):
        for name, arguments in NVIDIA_SMI.items():
            command = session.commands.run(name, ["nvidia-smi", *arguments], scratch)
            session.results.stage[name] = command.output.text() + command.errors.text()
