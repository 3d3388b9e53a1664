"""The facts that decide which skips are expected. None comes from gpuferry, which is what they judge.

As a program it prints them as JSON: python3 -m runner.host DIR
"""

import ctypes
import json
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

PACKAGES = "torch", "numpy", "pytest", "pytest-timeout", "safetensors", "transformers", "deepspeed"
IO_URING_SETUP = 425


@dataclass
class Host:
    gpus: list[str] = field(default_factory=list)
    driver: str = ""
    is_double: bool = False
    has_nvidia_fs: bool = False
    others_may_use_gpu: bool = False
    has_dcgmi: bool = False
    kernel: str = ""
    is_gvisor: bool = False
    has_io_uring: bool = False
    has_kallsyms: bool = False
    has_systemd: bool = False
    in_kubernetes: bool = False
    has_system_daemon: bool = False
    cpus: int = 0
    memory_gib: int = 0
    is_root: bool = False
    has_setpriv: bool = False
    can_mount: bool = False
    has_memlock_limit: bool = False
    filesystem: str = ""
    device: str = ""
    free_gib: int = 0
    has_direct_io: bool = False
    shows_cached_pages: bool = False
    python: str = ""
    packages: dict[str, str] = field(default_factory=dict)

    @property
    def must_have_gds(self) -> bool:
        """Other hosts may have it too, and their tests then run."""
        is_supported = self.filesystem in ("ext4", "xfs") and self.device.startswith("/dev/nvme")
        return self.is_double or (self.has_nvidia_fs and is_supported)


def ask_driver() -> tuple[list[str], str]:
    """The GPUs' names, and the driver's CUDA version or its error."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return [], str(error)
    count, version, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return [], f"starting CUDA gave error {code}"
    cuda.cuDriverGetVersion(ctypes.byref(version))
    names = [ctypes.create_string_buffer(256) for _ in range(count.value)]
    for ordinal, name in enumerate(names):
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetName(name, len(name), device)
    return [
        name.value.decode() for name in names
    ], f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def has_io_uring() -> bool:
    ring: int = ctypes.CDLL(None).syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
    return ring >= 0


def can_mount(directory: Path) -> bool:
    command = ["unshare", "-Urm" if os.geteuid() else "-m", "mount", "-t", "ramfs", "none", str(directory)]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


def mount_of(directory: Path) -> tuple[str, str]:
    """The filesystem's type and its source."""
    found, longest = ("", ""), 0
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), line.split()[4])
        if directory.is_relative_to(point) and len(point) >= longest:
            kind, source = line.partition(" - ")[2].split(" ")[:2]
            found, longest = (kind, source), len(point)
    return found


def has_direct_io(directory: Path) -> bool:
    try:
        os.close(os.open(directory / "direct", os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600))
    except OSError:
        return False
    return True


def shows_cached_pages(directory: Path) -> bool:
    (directory / "cached").write_bytes(b"cached")
    with open(directory / "cached", "rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            return False
    return True


def examine(directory: Path) -> Host:
    (gpus, driver), (filesystem, device) = ask_driver(), mount_of(directory)
    # gVisor gives this date as that of its kernel's build.
    is_gvisor = "Sun Jan 10 15:06:54 PST 2016" in platform.version()
    control, cgroups = Path("/dev/nvidiactl"), Path("/proc/self/cgroup")
    return Host(
        gpus=gpus,
        driver=driver,
        is_double=any("test double" in name for name in gpus),
        has_nvidia_fs=Path("/dev/nvidia-fs0").exists(),
        others_may_use_gpu=control.exists() and control.stat().st_mode & 0o006 == 0o006,
        has_dcgmi=bool(shutil.which("dcgmi")),
        kernel=f"{platform.release()} {platform.machine()}",
        is_gvisor=is_gvisor,
        # Where gVisor has the call, it cannot register files or memory.
        has_io_uring=not is_gvisor and has_io_uring(),
        has_kallsyms=Path("/proc/kallsyms").exists(),
        has_systemd=Path("/run/systemd/system").exists(),
        in_kubernetes=cgroups.exists() and "kubepods" in cgroups.read_text(),
        has_system_daemon=any(Path("/run/gpuferry").glob("*")),
        cpus=len(os.sched_getaffinity(0)),
        memory_gib=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30,
        is_root=os.geteuid() == 0,
        has_setpriv=bool(shutil.which("setpriv")),
        can_mount=can_mount(directory),
        has_memlock_limit=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY,
        filesystem=filesystem,
        device=device,
        free_gib=shutil.disk_usage(directory).free >> 30,
        has_direct_io=has_direct_io(directory),
        shows_cached_pages=shows_cached_pages(directory),
        python=platform.python_version(),
        packages={name: it.version for name in PACKAGES for it in metadata.distributions(name=name)},
    )


if __name__ == "__main__":
    print(json.dumps(asdict(examine(Path(sys.argv[1])))))
