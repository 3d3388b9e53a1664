"""`gpuferry.open`, against Python's own files."""

import errno
import io
import os
import pickle
import random
import tarfile
import zipfile

import gpuferry
import numpy
import pytest
from support import MIB, eventually, evict, noise, python, traffic

pytestmark = pytest.mark.usefixtures("daemon")
SIZES = 0, 1, 100, 4096, 70_000, MIB + 1, 9 * MIB


def cold(path, data):
    path.write_bytes(data)
    evict(path)
    return path


@pytest.mark.parametrize("seed", range(4))
def test_random_reads_and_seeks_match_a_plain_file(folder, seed):
    generator, data = random.Random(seed), noise(seed, 40 * MIB + seed)
    with gpuferry.open(cold(folder / "f", data), cached=[None, True, False, None][seed]) as file:
        model = io.BytesIO(data)
        for _ in range(150):
            size, action = generator.choice(SIZES), generator.randrange(6)
            if action == 0:
                place = generator.choice([(generator.randrange(len(data) + 9), 0), (size, 1), (-size, 2)])
                assert file.seek(*place) == model.seek(*place)
            elif action == 1:
                ours, theirs = bytearray(size), bytearray(size)
                assert (file.readinto(ours), hash(bytes(ours))) == (
                    model.readinto(theirs),
                    hash(bytes(theirs)),
                )
            elif action == 2:
                assert file.readline() == model.readline()
            else:
                assert hash(file.read(size)) == hash(model.read(size))
            assert file.tell() == model.tell()
        assert hash(file.read()) == hash(model.read()) and file.read() == b""


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_and_seeks_match_a_plain_file(folder, seed):
    generator, model = random.Random(seed), io.BytesIO()
    with gpuferry.open("data:f", "wb") as file:
        for step in range(40):
            if generator.random() < 0.25:
                place = generator.choice([(generator.randrange(model.tell() + 9), 0), (5000, 1), (0, 2)])
                assert file.seek(*place) == model.seek(*place)
            data = noise(step, generator.choice(SIZES))
            assert (file.write(data), file.tell()) == (model.write(data), model.tell())
        file.flush()
        assert not (folder / "f").exists()
    assert hash((folder / "f").read_bytes()) == hash(model.getvalue())


def test_it_reads_ahead_of_a_sequential_reader_and_not_of_a_random_one(ferry, folder):
    with gpuferry.open(cold(folder / "f", noise(1, 96 * MIB))) as file:
        for offset in range(90 * MIB, 0, -9 * MIB):
            file.seek(offset)
            file.read(10)
        assert traffic(ferry, "read") <= 10 * (64 << 10)
        file.seek(0)
        file.read(40 * MIB)
        eventually("it has read ahead", lambda: traffic(ferry, "read") >= 56 * MIB)
    assert traffic(ferry, "read") <= 70 * MIB


def test_a_write_returns_before_the_drive_has_it(slow, folder, monkeypatch):
    monkeypatch.setenv("GPUFERRY_SOCKET", slow.socket)
    gpuferry.default_client().close()
    with gpuferry.open("data:f", "wb") as file:
        file.write(bytes(9 * MIB))
        assert traffic(slow, "write") < 8 * MIB
    assert traffic(slow, "write") == (folder / "f").stat().st_size == 9 * MIB


def test_libraries_take_it_as_a_file(folder):
    array = numpy.arange(3_000_000)
    with gpuferry.open(folder / "a", "wb") as file:
        numpy.save(file, array)
        pickle.dump(array, file, 5)
    with gpuferry.open(folder / "a") as file:
        assert isinstance(file, io.BufferedIOBase) and (file.name, file.mode) == (folder / "a", "rb")
        assert (numpy.load(file) == array).all() and (pickle.load(file) == array).all()
    with gpuferry.open(folder / "z", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.write(folder / "a", "a")
    with gpuferry.open(folder / "t", "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(folder / "z", "z")
    with gpuferry.open(folder / "t") as file, tarfile.open(fileobj=file) as archive:
        assert zipfile.ZipFile(archive.extractfile("z")).testzip() is None
    with io.TextIOWrapper(gpuferry.open(folder / "text", "wb"), "utf-8") as file:
        print("é", file=file)
    assert (folder / "text").read_bytes() == "é\n".encode()


def test_an_exception_leaves_the_earlier_file_and_an_empty_write_empties_it(folder):
    (folder / "f").write_bytes(b"earlier")
    with pytest.raises(KeyError), gpuferry.open(folder / "f", "wb") as file:
        file.write(bytes(9 * MIB + 1))
        raise KeyError
    assert file.closed and (folder / "f").read_bytes() == b"earlier" and os.listdir(folder) == ["f"]
    gpuferry.open(folder / "f", "wb").close()
    assert (folder / "f").read_bytes() == b""


def test_text_is_saved_whole_or_not_at_all(folder):
    (folder / "f").write_bytes(b"earlier")
    with pytest.raises(KeyError), gpuferry.open(folder / "f", "wb") as file, io.TextIOWrapper(file) as text:
        text.write("part")
        raise KeyError
    assert file.closed and (folder / "f").read_bytes() == b"earlier"
    code = "import gpuferry, io; text = io.TextIOWrapper(gpuferry.open('data:f', 'wb')); text.write('whole')"
    assert "was not saved" in python(f"{code}; raise KeyError", status=1).stderr
    assert (folder / "f").read_bytes() == b"earlier"
    assert python(code).stderr == "" and (folder / "f").read_bytes() == b"whole"
    with gpuferry.open(folder / "f", "wb") as file:
        try:
            raise KeyError
        except KeyError:
            file.close()
    assert (folder / "f").read_bytes() == b""


def test_a_failed_write_is_never_committed(folder):
    (folder / "f").write_bytes(b"earlier")
    file = gpuferry.open(folder / "f", "wb")
    file.seek(1 << 62)
    with pytest.raises(OSError):
        file.write(bytes(40 * MIB))
    with pytest.raises(OSError):
        file.close()
    assert file.closed and (folder / "f").read_bytes() == b"earlier"


def test_a_forgotten_file_is_saved_and_a_forked_child_disturbs_neither_kind(folder):
    code = """if True:
        import gpuferry, os, sys, warnings
        warnings.filterwarnings("ignore", ".* is multi-threaded")
        gpuferry.open("data:dropped", "wb").write(b"dropped")
        writer, reader = gpuferry.open("data:kept", "wb"), gpuferry.open("data:source")
        expected = open(sys.argv[1], "rb").read()
        writer.write(b"once")
        assert reader.read(9 << 20) == expected[: 9 << 20]
        if not (child := os.fork()):
            reader.seek(0)
            sys.exit(reader.read() != expected)
        assert os.waitpid(child, 0)[1] == 0 and not os.path.exists(sys.argv[2])
        assert reader.read() == expected[9 << 20 :]"""
    assert python(code, cold(folder / "source", noise(1, 40 * MIB)), folder / "kept").stderr == ""
    assert [(folder / name).read_bytes() for name in ("dropped", "kept")] == [b"dropped", b"once"]


def test_bad_uses_are_refused(folder):
    for mode in "r", "w", "ab", "r+b", None:
        with pytest.raises(ValueError, match="'rb' or 'wb'"):
            gpuferry.open(folder / "f", mode)
    for mode in "rb", "wb":
        with pytest.raises(FileNotFoundError):
            gpuferry.open(folder / "missing/f", mode)
    with pytest.raises(TypeError):
        gpuferry.open(1)
    with gpuferry.open(cold(folder / "f", bytes(9 * MIB))) as file:
        with pytest.raises(OSError, match="negative"):
            file.seek(-1)
        with pytest.raises(io.UnsupportedOperation):
            file.write(b"x")
        os.truncate(folder / "f", 10)
        with pytest.raises(OSError) as caught:
            file.read()
        assert caught.value.errno == errno.ENODATA
    with pytest.raises(ValueError, match="closed"):
        file.read(1)
    exec("from gpuferry import *", names := {})
    assert "open" not in names
