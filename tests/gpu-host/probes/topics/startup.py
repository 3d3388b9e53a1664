"""Finding NVIDIA's libraries, and starting them as the service does."""

import contextlib
import ctypes
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from .. import cufile, driver
from ..driver import attempt
from ..peer import SERVICE_USER, Channel, Peer, become
from ..probe import Answer, Skip, need_root, on_double, probe

_CALLS_OF_CUDA_12_2 = """
cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuDeviceGetPCIBusId cuDeviceGetUuid_v2 cuDevicePrimaryCtxRelease_v2
cuDevicePrimaryCtxRetain cuEventDestroy_v2 cuEventQuery cuEventRecord cuIpcCloseMemHandle cuIpcGetMemHandle
cuIpcOpenMemHandle_v2 cuMemAlloc_v2 cuMemExportToShareableHandle cuMemFree_v2 cuMemGetAddressRange_v2
cuMemHostRegister_v2 cuMemHostUnregister cuMemImportFromShareableHandle cuMemMap cuMemRetainAllocationHandle
cuMemcpy2DAsync_v2 cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuPointerGetAttribute
cuPointerGetAttributes cuStreamDestroy_v2 cuStreamWaitEvent cuStreamWaitValue32_v2
cuThreadExchangeStreamCaptureMode
"""

# Prints the file that the loader chooses for a name, and what cuInit gives there.
_LOAD = """
import ctypes, json, sys
try:
    library = ctypes.CDLL(sys.argv[1])
except OSError:
    sys.exit(print("null"))
found = (ctypes.c_char_p * 4)()
ctypes.CDLL(None).dladdr(getattr(library, sys.argv[2]), found)
started = {"cuInit": library.cuInit(0)} if sys.argv[2] == "cuInit" else {}
print(json.dumps({"file": found[0].decode(), **started}))
"""

# Those settings of gpuferry@.service that could stand in a library's way.
_HARDENING = [
    "DynamicUser=yes",
    "AmbientCapabilities=CAP_SETUID CAP_SETGID",
    "CapabilityBoundingSet=CAP_SETUID CAP_SETGID",
    "NoNewPrivileges=yes",
    "ProtectKernelModules=yes",
    "ProtectKernelLogs=yes",
    "ProtectControlGroups=yes",
    "RestrictNamespaces=yes",
    "RestrictRealtime=yes",
    "LockPersonality=yes",
    "RestrictAddressFamilies=AF_UNIX AF_NETLINK AF_INET AF_INET6",
    "SystemCallFilter=@system-service",
    "SystemCallErrorNumber=EPERM",
    "RuntimeMaxSec=15",
]
_START_BOTH = """
import ctypes, json, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
codes = {"cuInit": cuda.cuInit(0), "context": cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)}
cuda.cuCtxSetCurrent(context)
try:
    codes["cuFileDriverOpen"] = ctypes.CDLL(sys.argv[1]).cuFileDriverOpen()
except OSError as error:
    codes["cuFileDriverOpen"] = str(error)
print(json.dumps(codes))
"""
_NO_NEW_PRIVILEGES = 38


def _output_of(*command: str, **environment: str) -> Any:
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _loaded(name: str, symbol: str, **environment: str) -> Any:
    return _output_of(sys.executable, "-I", "-c", _LOAD, name, symbol, **environment)


@probe("Does this driver still have the calls of CUDA 12.2, and which forms of the batched copy has it?")
def driver_symbols() -> Answer:
    library = driver.library()
    yield {
        "cuda_version": driver.get("cuDriverGetVersion"),
        "missing": [name for name in _CALLS_OF_CUDA_12_2.split() if not hasattr(library, name)],
        **{name: hasattr(library, name) for name in ("cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2")},
    }


@probe("Where are the copies of libcufile, and does the loader find one by itself?")
def finding_cufile() -> Answer:
    yield {
        "copies": list(map(str, cufile.copies())),
        "found_in_this_environment": _loaded(cufile.NAME, "cuFileDriverOpen"),
        "found_by_a_service": _loaded(cufile.NAME, "cuFileDriverOpen", LD_LIBRARY_PATH="", LD_PRELOAD=""),
    }


@probe("Which file does each name of libcuda load, and does the toolkit's stub win if it is on the path?")
def finding_the_driver() -> Answer:
    names = "libcuda.so", "libcuda.so.1"
    stub = min(Path("/usr/local").glob("cuda*/lib64/stubs/libcuda.so"), default=None)
    yield {"stub": stub and str(stub), "usual": {name: _loaded(name, "cuInit") for name in names}}
    if stub is not None:
        path = ":".join(filter(None, (str(stub.parent), os.environ.get("LD_LIBRARY_PATH"))))
        yield {"with_the_stub_first": {name: _loaded(name, "cuInit", LD_LIBRARY_PATH=path) for name in names}}


@probe("Can cuInit succeed in a process where it has failed, once the cause has gone?", may_crash=True)
def init_after_a_failure() -> Answer:
    # A fabric manager that has not started cannot be arranged, so these are the causes that can.
    def with_no_visible_gpu(_: Channel) -> list[str]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        first = attempt("cuInit", 0)
        del os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        return [first, attempt("cuInit", 0)]

    def with_no_descriptors(_: Channel) -> list[str]:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        first = attempt("cuInit", 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return [first, attempt("cuInit", 0)]

    driver.library()
    for cause in with_no_visible_gpu, with_no_descriptors:
        yield {cause.__name__: Peer(cause).result_or_signal()}


@probe("Do CUDA and cuFile start for a user who has no groups and cannot gain privileges?", may_crash=True)
def start_as_a_service_user() -> Answer:
    need_root()
    driver.library()
    has_cufile = False
    with contextlib.suppress(Skip):
        has_cufile = bool(cufile.library())
    os.chown(".", SERVICE_USER, SERVICE_USER)
    become(SERVICE_USER)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    yield {"cuda": driver.outcome(driver.start)}
    try:
        yield {"cufile": cufile.open_driver(allows_compat_mode=True) if has_cufile else "not installed"}
    except Skip as reason:
        yield {"cufile": str(reason)}


@probe("Do CUDA and cuFile start under the hardening of the service's unit?", seconds=25)
def start_under_the_units_hardening() -> Answer:
    need_root()
    if on_double() or not (Path("/run/systemd/system").is_dir() and shutil.which("systemd-run")):
        raise Skip("it needs systemd and NVIDIA's driver")
    if not os.access(python := "/usr/bin/python3", os.X_OK):
        raise Skip(f"it needs {python}, which any user can run")
    settings = [f"--property={setting}" for setting in _HARDENING]
    library = str(next(reversed(cufile.copies()), cufile.NAME))
    run = "systemd-run", "--quiet", "--pipe", "--collect", "--setenv=CUFILE_LOGFILE_PATH=/dev/null"
    yield _output_of(*run, *settings, python, "-I", "-c", _START_BOTH, library)
