"""Shared reads and the read-through cache, from the drop-ins and under the switch."""

import hashlib
import os
import re
import shutil
import struct
import subprocess
import sys
import zlib

import gpuferry
import pytest
from support import (
    GPUFERRY,
    MIB,
    NEEDS_FUSE,
    PROGRAMS,
    Daemon,
    eventually,
    new_folder,
    noise,
    python,
    run,
    traffic,
)

PROGRAM = sys.executable, PROGRAMS / "shared_load.py"


def cached(folder, cache):
    return Daemon(folder, f"cache = true\n[cache]\ndirectories = ['{cache}']\nmin_free_bytes = 1")


@pytest.fixture(scope="module")
def source():
    """A mount of 100 MB/s with the model in each format, and the id of the process that serves it."""
    if os.geteuid() or not shutil.which("bindfs"):
        pytest.skip(NEEDS_FUSE)
    with new_folder() as backing, new_folder() as point:
        run(*PROGRAM, backing, 0, 0, OMP_NUM_THREADS="1")
        with subprocess.Popen(["bindfs", "-f", "--read-rate=100000000", backing, point]) as server:
            try:
                eventually("it is mounted", point.is_mount)
                yield point, server.pid
            finally:
                subprocess.run(["umount", "--lazy", point])
                server.terminate()


def source_reads(daemon, source, ranks):
    variables = {"GPUFERRY": "1", "GPUFERRY_SOCKET": daemon.socket, "OMP_NUM_THREADS": "1"}
    lines = run(*PROGRAM, *source, ranks, **variables).stdout.splitlines()
    assert len(lines) == 8
    return {way: round(float(share), 3) for way, share in map(str.split, lines)}


def test_eight_ranks_read_a_slow_source_once(source):
    with Daemon(source[0]) as daemon:
        shares = source_reads(daemon, source, 8)
    print(shares)
    assert all(1 <= share <= 1.05 for share in shares.values()), shares


def test_after_one_load_and_a_restart_only_headers_come_from_the_source(source, folder):
    with cached(source[0], folder) as daemon:
        first = source_reads(daemon, source, 8)
    with cached(source[0], folder) as daemon:
        second = source_reads(daemon, source, 1)
    print(first, second)
    assert all(1 <= share <= 1.05 for share in first.values()), first
    assert max(second.values()) < 0.01 and second["ours"] == second["split"] == second["stream"] == 0, second


def test_a_file_on_fuse_is_opened_once_for_its_tensors_and_closed_with_the_librarys_handle(source):
    """Each open would empty the page cache, and the job would read again what it had mapped."""
    code = """if True:
        import contextlib, glob, os, sys, safetensors
        from gpuferry._cache import is_resident

        def is_open_in_daemon():
            for link in glob.glob(f"/proc/{sys.argv[2]}/fd/*"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(link) == sys.argv[1]:
                        return True
            return False

        with safetensors.safe_open(sys.argv[1], "pt") as file, open(sys.argv[1], "rb") as other:
            file.get_tensor("layer.0")
            other.read(8 << 20)
            for _ in range(3):
                file.get_tensor("layer.5")
            print(is_resident(other.fileno(), 0, 8 << 20), is_open_in_daemon())
        print(is_open_in_daemon())"""
    with Daemon(source[0]) as daemon:
        variables = {"GPUFERRY": "1", "GPUFERRY_SOCKET": daemon.socket}
        output = python(code, source[0] / "unedited", daemon.process.pid, **variables).stdout
    assert output == "True True\nFalse\n"


def test_every_load_of_an_array_uses_the_cache(source, folder, monkeypatch):
    with cached(source[0], folder) as daemon:
        monkeypatch.setenv("GPUFERRY_SOCKET", daemon.socket)
        code = "import gpuferry.numpy, sys; [gpuferry.numpy.load(sys.argv[1]) for _ in range(3)]"
        python(code, source[0] / "a.npy")
        with gpuferry.connect() as ferry:
            assert traffic(ferry, "read") == 3 * 48 * MIB


def test_a_completion_says_what_came_from_the_cache(folder, device):
    import torch

    data, into = noise(1, 5 * MIB), torch.empty(5 * MIB, dtype=torch.uint8, device=device)
    (folder / "f").write_bytes(data)
    with new_folder() as cache, cached(folder, cache) as daemon, gpuferry.connect(daemon.socket) as ferry:
        assert ferry.read("data:f", into).result().bytes_from_cache == 0
        with ferry.open(folder / "f") as handle:
            assert handle.uses_cache and ferry.read(handle, into).result().bytes_from_cache == len(data)
    assert into.cpu().numpy().tobytes() == data


def test_a_block_is_named_and_laid_out_as_version_1_of_the_format_says(source, folder):
    """Users keep their caches across upgrades, so this must never change."""
    path, data = source[0] / "format", noise(2, 4 * MIB + 5)
    path.write_bytes(data)
    with cached(source[0], folder) as daemon:
        run(GPUFERRY, "cache", "warm", path, "--socket", daemon.socket)
    with open("/proc/mounts") as mounts:
        [(server, _, kind)] = [line.split()[:3] for line in mounts if f" {source[0]} " in line]
    filesystem, status = "-".join(re.findall("[A-Za-z0-9]+", f"{kind} {server}")), path.stat()
    version = struct.pack("<4Q", status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    key = hashlib.sha256(version + f"{filesystem[-200:]}\0{path}".encode()).hexdigest()[:32]
    shard = (int(key[16:], 16) + 0x9E3779B97F4A7C15) % 2**64 >> 56
    block = (folder / f"gpuferry-v1/{shard:02x}/{key}-1").read_bytes()
    page, message, footer = block[:4096], block[4096:-16], block[-16:]
    assert page == data[-5:].ljust(4096, b"\0") and message.endswith(struct.pack("<I", zlib.crc32(page)))
    assert footer == struct.pack("<II", len(message), zlib.crc32(message)) + b"GPUFCAC1"
