"""Makes each kind of transfer that the first release had, and prints the version of gpuferry that it used.

It runs in the folder that the daemon serves as `data`.
"""

import errno
import random
from pathlib import Path

import gpuferry

SIZE, CUT = (5 << 20) + 3, 1 << 20


def move_bytes(ferry, allocate, route):
    data = random.randbytes(SIZE)
    source = allocate(SIZE)
    source[:] = data
    for mode in "in_place", "sync", "atomic":
        Path("f").unlink(missing_ok=True)
        done = ferry.write("data:f", source, mode=mode, route=route).result()
        assert Path("f").read_bytes() == data and done.bytes == SIZE and route in ("auto", done.route)
    with open("f", "rb") as passed, ferry.open("data:f") as handle:
        assert handle.size == SIZE
        for file in "data:f", "f", passed, handle:
            ferry.read(file, into := allocate(SIZE - 1), 1, route=route).result()
            assert bytes(into) == data[1:]
        head, tail = allocate(100), allocate(CUT)
        ferry.readv(handle, [(7, head), (SIZE - CUT, tail)], route=route).result()
        assert (bytes(head), bytes(tail)) == (data[7:107], data[-CUT:])
    Path("g").write_bytes(b"earlier")
    with ferry.open("data:g", "atomic", expected_size=SIZE) as handle:
        ferry.writev(handle, [(0, source[:CUT]), (CUT, source[CUT:])], route=route).result()
        assert Path("g").read_bytes() == b"earlier"
    assert Path("g").read_bytes() == data


def read_small_blocks(ferry):
    data, into = Path("f").read_bytes(), ferry.alloc(CUT)
    with ferry.open("data:f") as handle:
        for start in range(0, 4 * CUT, CUT):
            reads = [ferry.read(handle, into[at : at + 4096], start + at) for at in range(0, CUT, 4096)]
            assert sum(read.result().bytes for read in reads) == CUT and bytes(into) == data[start:][:CUT]


def error_of(future):
    try:
        future.result()
    except OSError as error:
        return error.errno


with gpuferry.connect() as ferry:
    events = ferry.watch()
    for allocate in ferry.alloc, bytearray:
        move_bytes(ferry, allocate, "auto")
    for route in "auto", "staged", "gds":
        move_bytes(ferry, lambda size: ferry.alloc(size, device=0), route)
    read_small_blocks(ferry)
    assert error_of(ferry.read("data:missing", ferry.alloc(1))) == errno.ENOENT
    assert error_of(ferry.read("data:f", ferry.alloc(SIZE + 1))) == errno.ENODATA
    first = next(events)
    assert (first.path, first.direction, first.bytes) == ("f", "write", SIZE)
print(gpuferry.__version__)
