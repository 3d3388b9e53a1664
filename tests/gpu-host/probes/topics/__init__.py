"""The probes, by topic. Importing a module registers its probes."""

from . import capture, copies, gds, kernel, monitoring, pinning, pytorch, sharing, startup, virtual_memory

__all__ = [
    "capture",
    "copies",
    "gds",
    "kernel",
    "monitoring",
    "pinning",
    "pytorch",
    "sharing",
    "startup",
    "virtual_memory",
]
