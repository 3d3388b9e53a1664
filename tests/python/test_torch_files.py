"""`gpuferry.torch.save` and `load` against PyTorch's own, on the same objects and files."""

import errno
import functools
import gzip
import io
import os
import pickle
import random
import subprocess
import sys
import tempfile
import zipfile

import gpuferry.torch
import pytest
import torch
from features import FEATURES, needs
from support import MIB, eventually, evict, python, raw, traffic
from torch_cases import CASES, described, generated, outcome, random_tensor, with_bulk

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("ignore")]
SEED, COUNT = int(os.environ.get("GPUFERRY_TEST_SEED", 1)), int(os.environ.get("GPUFERRY_TEST_CASES", 100))


def saved_by_both(folder, value, name="state.pt", **keywords):
    """Checks that the files are the same to the byte, and returns gpuferry's."""
    ours, stock = folder / "ours" / name, folder / "stock" / name
    for path, save in (ours, gpuferry.torch.save), (stock, torch.save):
        path.parent.mkdir(exist_ok=True)
        save(value, path, **keywords)
    assert ours.stat().st_size == stock.stat().st_size
    assert (ours.read_bytes() == stock.read_bytes()) is True
    return ours


def loaded_by_both(path, opened=lambda path: path, **keywords):
    evict(path)
    ours = outcome(lambda: gpuferry.torch.load(opened(path), **keywords))
    assert ours == outcome(lambda: torch.load(opened(path), **keywords))
    return ours


def is_error(result):
    return isinstance(result[0], type) and issubclass(result[0], Exception)


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_object_gives_the_file_and_the_load_of_stock(ferry, folder, case):
    path = saved_by_both(folder, with_bulk(case))
    assert zipfile.ZipFile(path).testzip() is None and traffic(ferry, "write") == path.stat().st_size
    assert not is_error(loaded_by_both(path, weights_only=False))
    assert 0.99 < traffic(ferry, "read") / path.stat().st_size <= 1
    safely = loaded_by_both(path, weights_only=True)
    assert safely[0] is pickle.UnpicklingError or case != "custom_classes"


def test_generated_sizes_give_the_file_and_the_load_of_stock(ferry, folder):
    for seed in range(SEED, SEED + COUNT // 5):
        print("seed", seed)
        before, tensors = traffic(ferry, "read"), generated(seed)
        loaded = loaded_by_both(saved_by_both(folder, tensors), weights_only=True)
        assert not is_error(loaded)
        if FEATURES["empty storages that stay shared"] or all(
            it.untyped_storage().nbytes() for it in tensors
        ):
            assert loaded == described(tensors)
        assert traffic(ferry, "read") > before + 4 * MIB


@pytest.mark.parametrize("name", ["no-extension", "two.dots.pt", "é.pt", "a b\\c.pt", "x" * 200])
def test_the_zip_is_named_as_stock_names_it(folder, name):
    saved_by_both(folder, torch.arange(9), name)


@pytest.mark.parametrize(
    "keywords", [{"pickle_protocol": 4}, {"_disable_byteorder_record": True}, {"pickle_module": pickle}]
)
def test_the_arguments_of_save_mean_the_same(folder, keywords):
    assert not is_error(
        loaded_by_both(saved_by_both(folder, with_bulk("views"), **keywords), weights_only=False)
    )


@needs("a configuration for saves")
@pytest.mark.parametrize("setting", [{"save.storage_alignment": 4096}, {"save.compute_crc32": False}])
def test_the_configuration_applies_and_computed_offsets_are_right(folder, setting):
    from torch.utils.serialization import config

    with config.patch(setting | {"load.calculate_storage_offsets": True}):
        path = saved_by_both(folder, value := generated(3))
        assert loaded_by_both(path, mmap=True) == loaded_by_both(path) == described(value)


@needs("skip_data")
def test_a_save_without_data_is_left_to_stock(folder):
    with torch.serialization.skip_data():
        gpuferry.torch.save({"t": torch.ones(2 * MIB)}, folder / "f")
    assert torch.load(folder / "f")["t"].count_nonzero() == 0


def test_records_beyond_4_gib_have_the_headers_of_stock(folder):
    """Pages that were never written take no memory, and the stock file keeps only its short writes."""

    class Headers(io.RawIOBase):
        size, pieces = 0, {}

        def write(self, data):
            if len(data) < MIB:
                self.pieces[self.size] = bytes(data)
            self.size += len(data)
            return len(data)

    value = [
        torch.arange(5),
        torch.empty((4 << 30) + 5, dtype=torch.uint8),
        torch.empty(0),
        torch.arange(MIB),
    ]
    torch.save(value, stock := Headers())
    gpuferry.torch.save(value, path := folder / "archive")
    assert path.stat().st_size == stock.size
    with open(path, "rb") as file:
        assert {at: os.pread(file.fileno(), len(it), at) for at, it in stock.pieces.items()} == stock.pieces
        places = gpuferry.torch._loading._locate(file.fileno(), stock.size)
    reader = torch._C.PyTorchFileReader(str(path))
    assert [it.start for it in places.values()] == [reader.get_record_offset(name) for name in places]
    assert len(places) == 4


def test_more_records_than_a_short_directory_counts(folder):
    saved_by_both(folder, [torch.tensor(1) for _ in range(66_000)])


LOCATIONS = {
    "none": None,
    "cpu": "cpu",
    "meta": "meta",
    "device": torch.device("cuda", 1),
    "current": "cuda",
    "missing": "cuda:9",
    "unknown": "nonsense",
    "dict": {"cuda:0": "cpu", "cpu": "cuda:1"},
    "host function": lambda storage, location: storage,
    "picky function": lambda storage, location: storage.cuda(0) if location == "cpu" else None,
}


@pytest.mark.parametrize("location", LOCATIONS)
def test_map_location_means_the_same(folder, location):
    devices = "cuda:0", "cuda:0", "cpu", "cuda:1", "cpu", "cuda:0"
    value = [random_tensor(size, size).to(it) for it in devices for size in (9, 2 * MIB + 1)]
    result = loaded_by_both(saved_by_both(folder, value), map_location=LOCATIONS[location], weights_only=True)
    assert is_error(result) == (location in ("missing", "unknown"))


@pytest.mark.gpu
def test_storages_go_straight_to_and_from_a_gpu(ferry, folder, monkeypatch):
    value = [random_tensor(size, size).cuda() for size in (9 * MIB, 5 * MIB + 1)]
    expected = list(map(raw, value))
    monkeypatch.setenv("GPUFERRY_COPY", "daemon")
    gpuferry.default_client().close()
    gpuferry.torch.save(value, folder / "f")
    evict(folder / "f")
    assert list(map(raw, gpuferry.torch.load(folder / "f", weights_only=True))) == expected
    for direction in "read", "write":
        on_gpu = [
            it.bytes for it in ferry.stats().traffic if it.direction == direction and it.route != "host"
        ]
        assert sum(on_gpu) == 14 * MIB + 1


def test_a_mapping_and_a_warm_file_are_left_to_stock(ferry, folder):
    path = saved_by_both(folder, value := generated(1))
    assert described(gpuferry.torch.load(path)) == described(value)
    assert not is_error(loaded_by_both(str(path), mmap=True))
    assert loaded_by_both(path, lambda it: open(it, "rb"), mmap=True)[0] is ValueError  # noqa: SIM115
    assert traffic(ferry, "read") == 0


def test_a_loaded_tensor_is_ordinary_memory(folder):
    evict(path := saved_by_both(folder, torch.zeros(2 * MIB)))
    tensor = gpuferry.torch.load(path)
    with open("/proc/self/maps") as maps:
        spans = [(line, *(int(it, 16) for it in line.split()[0].split("-"))) for line in maps]
    [line] = [line for line, start, end in spans if start <= tensor.data_ptr() < end]
    assert " rw-p 00000000 00:00 0" in line and tensor.data_ptr() % 64 == 0


OPENERS = {
    "buffered": (open, True),
    "raw": (lambda path, mode: open(path, mode, buffering=0), True),  # noqa: SIM115
    "gzip": (lambda path, mode: gzip.open(path, mode, compresslevel=0), False),  # noqa: SIM115
    "gpuferry": (gpuferry.open, True),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_file_objects_get_the_bytes_of_stock_and_stay_usable(ferry, folder, kind):
    (opener, uses_daemon), value = OPENERS[kind], with_bulk("views")
    torch.save(value, stock := io.BytesIO())
    for before, after in (b"before", b"after"), (b"", b""):
        with opener(folder / "f", "wb") as file:
            file.write(before)
            gpuferry.torch.save(value, file)
            assert file.tell() == len(before) + stock.tell()
            file.write(after)
        with opener(folder / "f", "rb") as file:
            assert (file.read() == before + stock.getvalue() + after) is True
    assert not is_error(loaded_by_both(folder / "f", lambda it: opener(it, "rb"), weights_only=True))
    assert [traffic(ferry, it) > 6 * MIB for it in ("read", "write")] == [uses_daemon] * 2


def test_memory_appended_and_nameless_files_work(folder):
    value = with_bulk("views")
    (folder / "f").write_bytes(b"header")
    with open(folder / "f", "a+b") as appended, tempfile.TemporaryFile(dir=folder) as nameless:
        for file, start in (io.BytesIO(), 0), (appended, 6), (nameless, 0):
            gpuferry.torch.save(value, file)
            if not isinstance(file, io.BytesIO):
                evict(f"/proc/self/fd/{file.fileno()}")
            results = []
            for load in gpuferry.torch.load, torch.load:
                file.seek(start)
                results.append(outcome(functools.partial(load, file, weights_only=True)))
            assert results[0] == results[1]
            if FEATURES["zips that follow other bytes"] or not start:
                assert results[0] == described(value)


def test_old_and_repacked_formats_load_as_with_stock(folder):
    value = with_bulk("views")
    gpuferry.torch.save(value, folder / "old", _use_new_zipfile_serialization=False)
    assert loaded_by_both(folder / "old", weights_only=False) == described(value)
    source = zipfile.ZipFile(saved_by_both(folder, value))
    for method in zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED:
        with zipfile.ZipFile(folder / "packed", "w", method) as packed:
            for name in reversed(source.namelist()):
                packed.writestr(name, source.read(name))
        assert loaded_by_both(folder / "packed", weights_only=True) == described(value)


def test_a_big_endian_file_is_swapped(folder):
    writer = torch._C.PyTorchFileWriter(str(folder / "big"))
    source = zipfile.ZipFile(saved_by_both(folder, tensor := random_tensor(1, 5 * MIB, torch.int32)))
    for name in "data.pkl", "byteorder", "data/0":
        data = b"big" if name == "byteorder" else source.read(f"state/{name}")
        writer.write_record(name, data, len(data))
    writer.write_end_of_file()
    assert not is_error(loaded_by_both(folder / "big", map_location="cuda:0"))
    evict(folder / "big")
    assert raw(gpuferry.torch.load(folder / "big")) == tensor.numpy().byteswap().tobytes()


def test_damaged_files_give_the_result_or_the_error_of_stock(ferry, folder):
    path = saved_by_both(folder, [random_tensor(size, size) for size in (3 * MIB, 0, 70, 2 * MIB)])
    good, archive, results = path.read_bytes(), zipfile.ZipFile(path), set()
    # The headers of the storages, their descriptors and the directory, but not the pickle.
    headers = [it.header_offset for it in archive.infolist()[1:]]
    spots = [at + step for at in headers for step in range(-20, 60)] + list(
        range(archive.start_dir, len(good))
    )
    generator = random.Random(SEED)
    for number in range(3 * COUNT):
        data, at = bytearray(good), generator.choice(spots)
        print("case", number, "at", at)
        if number % 10 == 0:
            data = generator.choice([data[:at], data + b"junk", b"junk" + data, data[:at] + data[at + 1 :]])
        else:
            data[at] ^= 1 << generator.randrange(8)
        (damaged := folder / f"{number}.pt").write_bytes(data)
        results.add(is_error(loaded_by_both(damaged, weights_only=True)))
        damaged.unlink()
    assert results == {True, False} and traffic(ferry, "read") > 5 * MIB * COUNT // 2


def test_weights_only_refuses_a_payload_behind_large_tensors(ferry, folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    path = saved_by_both(folder, [random_tensor(1, 5 * MIB), Payload()])
    assert loaded_by_both(path, weights_only=True)[0] is pickle.UnpicklingError
    assert traffic(ferry, "read") > 0 and not (folder / "ran").exists()


def test_a_file_that_is_replaced_during_a_load_gives_no_mixture(folder):
    old, new = ([torch.full((40 * MIB,), it, dtype=torch.uint8) for _ in range(9)] for it in (1, 2))
    gpuferry.torch.save(old, path := folder / "f")
    gpuferry.torch.save(new, folder / "f.new")

    def replace(storage, _):
        if (folder / "f.new").exists():
            os.replace(folder / "f.new", path)
        return storage

    assert all(map(torch.equal, gpuferry.torch.load(path, replace), old))


def test_a_folder_a_link_and_a_device_are_paths_too(folder):
    gpuferry.torch.save(1, "data:target")
    (folder / "link").symlink_to("target")
    gpuferry.torch.save(2, folder / "link")
    assert (folder / "link").is_symlink() and gpuferry.torch.load("data:target") == 2
    os.link(folder / "target", folder / "twin")
    gpuferry.torch.save(3, folder / "twin")
    assert torch.load(folder / "target") == 3
    gpuferry.torch.save(4, "/dev/null")


def test_a_file_that_is_open_gets_the_data_unless_it_is_only_being_read(folder):
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        for value in 1, 2:
            gpuferry.torch.save(value, file.name)
            assert torch.load(io.BytesIO(os.pread(file.fileno(), MIB, 0))) == value
    gpuferry.torch.save("earlier", folder / "f")
    with open(folder / "f", "rb") as file:
        gpuferry.torch.save("later", folder / "f")
        assert (torch.load(file), torch.load(folder / "f")) == ("earlier", "later")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_failed_save_leaves_the_earlier_file(folder, is_zip):
    gpuferry.torch.save("earlier", folder / "f")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        gpuferry.torch.save([torch.ones(MIB), lambda: 1], folder / "f", _use_new_zipfile_serialization=is_zip)
    assert torch.load(folder / "f") == "earlier" and os.listdir(folder) == ["f"]
    with pytest.raises(RuntimeError if is_zip else FileNotFoundError) as caught:
        gpuferry.torch.save(1, folder / "missing/f", _use_new_zipfile_serialization=is_zip)
    assert caught.value.errno == errno.ENOENT and "missing" in str(caught.value)


@pytest.mark.parametrize("module", ["gpuferry.torch", "torch"])
def test_a_killed_save_leaves_the_earlier_file(slow, folder, module):
    torch.save("earlier", folder / "f")
    code = f"import sys, torch, gpuferry; {module}.save(torch.ones(32 << 20), sys.argv[1])"
    environment = os.environ | {"GPUFERRY_SOCKET": slow.socket, "GPUFERRY": str(int(module == "torch"))}
    with subprocess.Popen([sys.executable, "-c", code, folder / "f"], env=environment) as job:
        eventually("the save has begun", lambda: any(folder.glob(".gpuferry-*")))
        job.kill()
    eventually("the temporary file has gone", lambda: os.listdir(folder) == ["f"])
    assert torch.load(folder / "f") == "earlier"


def test_using_the_module_patches_nothing_and_loads_no_checkpoint_code(folder):
    code = """if True:
        import sys, torch
        before = dict(vars(torch.serialization))
        import gpuferry
        gpuferry.torch.save(torch.ones(2 << 20), sys.argv[1])
        gpuferry.torch.load(sys.argv[1])
        assert all(vars(torch.serialization)[name] is value for name, value in before.items())
        assert "torch.distributed.checkpoint" not in sys.modules"""
    python(code, folder / "f")
