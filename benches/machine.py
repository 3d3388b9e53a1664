"""The hardware and software that figures were taken on."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from harness import run

PACKAGES = (
    "gpuferry",
    "torch",
    "deepspeed",
    "safetensors",
    "fastsafetensors",
    "runai-model-streamer",
    "nixl-cu13",
    "kvikio-cu13",
    "instanttensor",
    "transformers",
)


def answer(*command: str | Path) -> str:
    """What an optional program prints, on one line."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True)
    return " ".join(done.stdout.split()) if done.returncode == 0 else ""


def describe(folder: Path, program: Path) -> dict[str, str]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    is_guest = " hypervisor" in Path("/proc/cpuinfo").read_text()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    device = answer("findmnt", "--noheadings", "--first-only", "--output=SOURCE", "--target", folder)
    filesystem = answer("findmnt", "--noheadings", "--first-only", "--output=FSTYPE", "--target", folder)
    drive = answer("lsblk", "--noheadings", "--nodeps", "--output=MODEL,SIZE,SUBSYSTEMS", device)
    versions = [f"{name} {it.version}" for name in PACKAGES for it in metadata.distributions(name=name)]
    return {
        "CPU": f"{len(os.sched_getaffinity(0))} × {models[0]}" + ", virtual" * is_guest,
        "Memory": f"{memory / 2**30:.0f} GiB",
        "Drive": ", ".join(filter(None, [device, drive, filesystem])),
        "GPU": answer("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader") or "none",
        "Kernel": f"{platform.system()} {platform.release()}",
        "Programs": ", ".join(
            filter(None, [run([program, "--version"]).strip(), answer("fio", "--version")])
        ),
        "Python": ", ".join([platform.python_version(), *versions]),
    }
