"""NVML's PCIe rates, and the output of dcgmi."""

import ctypes
import os
import shutil
import statistics
import struct
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint, c_void_p

from .. import driver
from ..probe import MIB, Answer, Skip, microseconds, probe, seconds_of

_RECEIVED, _RECEIVED_BYTES_FIELD = 1, 198


class _Nvml:
    """The GPU that CUDA numbers 0."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            raise Skip("this host has no libnvidia-ml.so.1") from None
        driver.call("cuDeviceGetUuid_v2", identity := ctypes.create_string_buffer(16), 0)
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetCount_v2", byref(count := c_uint()))
        for index in range(count.value):
            self._gpu, name = c_void_p(), ctypes.create_string_buffer(96)
            self._call("nvmlDeviceGetHandleByIndex_v2", index, byref(self._gpu))
            self._call("nvmlDeviceGetUUID", self._gpu, name, len(name))
            if name.value.decode().endswith(str(uuid.UUID(bytes=identity.raw))):
                return
        raise Skip("NVML does not list CUDA's first GPU")

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise Skip(f"NVML does not offer it here: {name} gave error {code}")

    def rate(self) -> int:
        self._call("nvmlDeviceGetPcieThroughput", self._gpu, _RECEIVED, byref(rate := c_uint()))
        return rate.value

    def counter(self) -> int | None:
        field = ctypes.create_string_buffer(struct.pack("I", _RECEIVED_BYTES_FIELD), 40)
        ask = getattr(self._library, "nvmlDeviceGetFieldValues", None)
        if ask is None or ask(self._gpu, 1, field):
            return None
        failure, value = struct.unpack("28xIQ", field.raw)
        return None if failure else int(value)


@probe("How long does asking NVML for a PCIe rate block, and what is the rate's unit?", is_timed=True)
def pcie_rates() -> Answer:
    driver.start()
    nvml, size, seconds = _Nvml(), 64 * MIB, 0.8
    yield {"call_us": microseconds(seconds_of(nvml.rate, 5))}
    host, gpu, stream = driver.pinned(size), driver.allocate(size), driver.new_stream()

    def copy() -> int:
        driver.start()
        count, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            driver.call("cuMemcpyHtoDAsync_v2", gpu, host, size, stream)
            driver.call("cuStreamSynchronize", stream)
            count += size
        return count

    rates, counted = [], []
    with ThreadPoolExecutor(1) as pool:
        copied = pool.submit(copy)
        while not copied.done():
            start, before = time.perf_counter(), nvml.counter()
            rates.append(nvml.rate())
            if before is not None and (after := nvml.counter()) is not None:
                # The counter wraps.
                counted.append((after - before) % (1 << 32) / (time.perf_counter() - start))
    rate = statistics.median(rates) or float("inf")
    yield {
        # The link's own headers count too, so this comes out below the true unit.
        "copied_bytes_per_unit": round(copied.result() / seconds / rate),
        "counted_bytes_per_unit": round(statistics.median(counted) / rate) if counted else None,
    }


@probe("Does dcgmi dmon flush each round when its output is a pipe?")
def dcgmi_flushes_each_round() -> Answer:
    if not shutil.which("dcgmi"):
        raise Skip("this host has no dcgmi")
    arrivals, command = [], ["dcgmi", "dmon", "-e", "203", "-d", "200", "-c", "6"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as monitor:
        assert monitor.stdout is not None
        while os.read(monitor.stdout.fileno(), 1 << 16):
            arrivals.append(time.monotonic())
    if monitor.returncode or not arrivals:
        raise Skip(f"dcgmi dmon does not work here: its exit status was {monitor.returncode}")
    yield {"flushes": arrivals[-1] - arrivals[0] > 0.5, "reads": len(arrivals)}
