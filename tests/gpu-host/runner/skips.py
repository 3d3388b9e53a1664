"""Which skips a host's facts explain. A reason that is not listed here fails the run."""

import re

from .host import Host


def explanation(host: Host, name: str, reason: str) -> str | None:
    """The fact that explains why the named test, probe or benchmark was skipped."""
    is_real, packages = not host.is_double, host.packages
    has_two_users = host.is_root and host.has_setpriv and not host.is_gvisor
    # A pattern of the reason, the fact that would explain it, and whether that holds.
    rules = [
        ("only the double|needs the CUDA double|doubled GPUs", "the GPU is real", is_real),
        ("the CUDA double (cannot|has no)|NVML does not offer", "the GPU is the double", host.is_double),
        ("this cuFile has no|P2PDMA alone", "cuFile is the double", host.is_double),
        ("needs two (doubled )?GPUs", "there is one GPU", len(host.gpus) < 2),
        ("GPUDirect Storage|the gds route|cuFile|libcufile", "there is no GDS", not host.must_have_gds),
        ("tmpfs has no GPUDirect Storage", "the GPU is real", is_real),
        ("needs a host without nvidia-fs|P2PDMA alone", "nvidia-fs is loaded", host.has_nvidia_fs),
        ("needs root|second user|needs to mount", "this is not root", not host.is_root),
        ("needs root and setpriv", "setpriv is not installed", not host.has_setpriv),
        ("lets the daemon import", "the real driver decides about another user", is_real and has_two_users),
        ("needs to mount|a mount namespace", "mounting is not allowed", not host.can_mount),
        (r"user \d+ cannot use the GPU", "the GPU's device files are private", not host.others_may_use_gpu),
        ("gVisor|second user|NVML does not offer", "this is gVisor", host.is_gvisor),
        ("^io_uring is not available|needs io_uring", "there is no io_uring", not host.has_io_uring),
        # Any other test must go on with the threads engine.
        ("io_uring is not available", "there is no io_uring", not host.has_io_uring and "io_uring" in name),
        ("higher RLIMIT_MEMLOCK", "locked memory is limited", host.has_memlock_limit),
        ("has no O_DIRECT", "the folder has no O_DIRECT", not host.has_direct_io),
        ("what is in the page cache", "the folder has no RWF_NOWAIT", not host.shows_cached_pages),
        ("/proc/kallsyms", "the kernel lists no symbols", not host.has_kallsyms),
        ("a daemon is running under", "the host has a daemon of its own", host.has_system_daemon),
        ("needs systemd", "there is no systemd or no real driver", not (host.has_systemd and is_real)),
        ("needs a Kubernetes pod", "this is not a pod", not host.in_kubernetes),
        ("has no dcgmi", "DCGM is not installed", not host.has_dcgmi),
        ("needs DeepSpeed", "DeepSpeed is not installed", "deepspeed" not in packages),
        ("only a newer release has", "the host has a PyTorch of its own", is_real),
    ]
    return next((fact for pattern, fact, holds in rules if holds and re.search(pattern, reason)), None)
