"""The zip checksums of a checkpoint's tensors."""

import zlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed.checkpoint as dcp
from features import needs
from gpuferry import _native
from gpuferry._checksums import Checksums
from gpuferry._memory import describe
from gpuferry.checkpoint import Reader, Writer
from support import MIB, held_stream, noise, raw, traffic, zips

pytestmark = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def filled(count, device):
    return torch.frombuffer(bytearray(noise(count, count + 1)), dtype=torch.uint8).to(device)[1:]


def test_every_tensor_passes_a_zip_check(folder, device):
    state = {str(count): filled(count, device) for count in (0, 1, 4097, 4 * MIB, 8 * MIB + 1, 21 * MIB)}
    dcp.save(state, storage_writer=Writer(folder))
    assert [archive.testzip() for archive in zips(folder)] == [None] * len(state)


@needs("a switch for checksums")
@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_with_checksums_off_none_is_computed_or_needed(ferry, folder, device, monkeypatch, writer):
    source, target = {"t": filled(MIB, device)}, {"t": torch.zeros(MIB, dtype=torch.uint8).to(device)}
    monkeypatch.delattr(_native, "crc32")
    torch.serialization.set_crc32_options(False)
    try:
        dcp.save(source if writer is Writer else {"t": source["t"].cpu()}, storage_writer=writer(folder))
    finally:
        torch.serialization.set_crc32_options(True)
    assert [archive.getinfo("archive/data/0").CRC for archive in zips(folder)] == [0]
    dcp.load(target, storage_reader=Reader(folder))
    assert raw(target["t"]) == raw(source["t"]) and traffic(ferry, "read") == MIB


@pytest.mark.gpu
def test_a_checksum_waits_for_the_callers_stream_and_for_no_other():
    source, target, other = filled(MIB, "cpu").pin_memory(), filled(MIB + 1, "cuda")[1:], filled(5, "cuda")
    checksums, expected = Checksums(), zlib.crc32(raw(other))
    checksums.of(describe(target, fills=False)[0])

    def of_target(stream):
        with torch.cuda.stream(stream):
            return checksums.of(describe(target, fills=False)[0])

    with ThreadPoolExecutor(1) as pool, held_stream() as release:
        target.copy_(source, non_blocking=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert checksums.of(describe(other, fills=False)[0]) == expected
        checksum = pool.submit(of_target, torch.cuda.current_stream())
        assert not wait([checksum], timeout=0.5).done
        release()
        assert checksum.result() == zlib.crc32(raw(source))
