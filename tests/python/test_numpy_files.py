"""`gpuferry.numpy.save` and `load`, against NumPy's own."""

import io
import os
import random

import gpuferry.numpy
import numpy
import pytest
import torch
from support import MIB, evict, noise, traffic

pytestmark = pytest.mark.usefixtures("daemon")


def large(dtype="f4"):
    return numpy.frombuffer(noise(1, 9 * MIB), dtype)


PLAIN = {
    "row": large,
    "fortran": lambda: numpy.asfortranarray(large().reshape(3, 3, -1)),
    "big-endian": lambda: large(">i8"),
    "dates": lambda: large("M8[ns]"),
    "text": lambda: large("S3"),
}
OTHERS = {
    "strided": lambda: large()[::2],
    "records": lambda: large([("é", "i4"), ("b", "f2", 2)]),
    "objects": lambda: numpy.array([{}, 1], object),
    "scalar": lambda: numpy.float16(3),
    "empty": lambda: numpy.empty((0, 3)),
    "list": lambda: [[1, 2]],
}


def outcome(load, *arguments, **keywords):
    try:
        it = load(*arguments, **keywords)
    except Exception as error:
        return type(error), str(error)
    content = it.tolist() if it.dtype.hasobject else hash(it.tobytes())
    return type(it), it.dtype, it.shape, it.size and it.strides, it.flags.writeable, content


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_files_and_arrays_are_those_of_numpy(ferry, folder, name):
    array = (PLAIN | OTHERS)[name]()
    gpuferry.numpy.save("data:ours", array)
    numpy.save(folder / "stock", array)
    assert (traffic(ferry, "write") > 9 * MIB) == (name in PLAIN)
    assert hash((folder / "ours.npy").read_bytes()) == hash((folder / "stock.npy").read_bytes())
    evict(path := folder / "ours.npy")
    for keywords in {}, {}, {"allow_pickle": True}, {"mmap_mode": "r"}, {"cached": True}:
        ours = outcome(gpuferry.numpy.load, path, **keywords)
        keywords.pop("cached", None)
        assert ours == outcome(numpy.load, path, **keywords)
    # Only the first load found the file cold.
    assert name not in PLAIN or traffic(ferry, "read") == 9 * MIB


def test_streams_archives_and_missing_files_are_left_to_numpy(folder):
    gpuferry.numpy.save(stream := io.BytesIO(), large())
    stream.seek(0)
    assert gpuferry.numpy.load(stream).tobytes() == large().tobytes()
    numpy.savez(folder / "z", a=[1])
    assert gpuferry.numpy.load(folder / "z.npz")["a"] == [1]
    for path in folder / "missing", folder:
        assert outcome(gpuferry.numpy.load, path) == outcome(numpy.load, path)
    with pytest.raises(FileNotFoundError):
        gpuferry.numpy.save(folder / "missing/f", large())


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_give_the_result_or_the_error_of_numpy(folder):
    numpy.save(stream := io.BytesIO(), numpy.arange(600.0).reshape(20, 30))
    generator, kinds = random.Random(1), set()
    for number in range(400):
        data = bytearray(stream.getvalue())
        data[generator.randrange(128)] ^= 1 << generator.randrange(8)
        (folder / "f").write_bytes(
            data if number % 8 else stream.getvalue()[: generator.randrange(len(data))]
        )
        ours, stock = (outcome(it.load, folder / "f") for it in (gpuferry.numpy, numpy))
        # Some of Python's messages hold an address.
        assert ours == stock or (len(ours) == 2 and ours[0] is stock[0]), data[:128]
        kinds.add(ours[0])
    assert {numpy.ndarray, ValueError} <= kinds


@pytest.mark.parametrize("cached", [None, False])
def test_workers_use_the_page_cache_unless_told_not_to(ferry, folder, cached):
    for index in range(4):
        numpy.save(folder / f"{index}.npy", numpy.full(MIB, index))
        evict(folder / f"{index}.npy")

    def read(name):
        return int(gpuferry.numpy.load(folder / name, cached=cached).sum())

    options = {"num_workers": 2, "collate_fn": read, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(sorted(os.listdir(folder)), batch_size=None, **options)
    assert list(loader) == [index * MIB for index in range(4)]
    assert traffic(ferry, "read") == (0 if cached is None else 32 * MIB)
