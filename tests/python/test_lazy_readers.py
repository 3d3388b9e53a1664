"""The switch's `safe_open` and `save_file`, against the safetensors library's."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import gpuferry
import pytest
import safetensors.torch
import torch
from gpuferry import _fetching, _read_ahead
from gpuferry._switch import _safetensors
from gpuferry.safetensors import _lazy
from support import MIB, evict, raw, traffic
from torch_cases import random_tensor

pytestmark = pytest.mark.usefixtures("daemon")
safe_open = _safetensors.safe_open(safetensors.safe_open)
save_file = _safetensors.save_file(safetensors.torch.save_file)
LAYERS = [f"layers.{index}.weight" for index in range(64)]


@pytest.fixture(autouse=True)
def on_a_fast_drive(monkeypatch):
    monkeypatch.setattr(_fetching, "_SLOW_RATE", 0)


@pytest.fixture
def model(folder):
    """64 tensors of 1 MiB, in a file that is not in the page cache."""
    tensors = {
        name: random_tensor(seed, MIB, torch.float32).view(512, 512) for seed, name in enumerate(LAYERS)
    }
    safetensors.torch.save_file(tensors, folder / "m", {"format": "pt"})
    evict(folder / "m")
    return folder / "m", tensors


def bytes_read(ferry):
    """Includes the reads ahead that are still under way."""
    threads, _ = _fetching._threads, _fetching._start_threads()
    threads.__exit__()
    return traffic(ferry, "read")


def is_mapped(tensor, path):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("order", ["natural", "sorted", "shuffled"])
def test_slices_on_four_threads_read_each_byte_once(ferry, model, order):
    path, tensors = model
    names = {"natural": LAYERS, "sorted": sorted(LAYERS), "shuffled": random.Random(1).sample(LAYERS, 64)}[
        order
    ]
    file = safe_open(path, framework="pt", device="cpu")
    slices = [file.get_slice(name) for name in names]
    assert (
        bytes_read(ferry) == 0 and slices[0].get_shape() == [512, 512] and file.metadata() == {"format": "pt"}
    )
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda it: it[...], slices))
    file.__exit__(None, None, None)
    assert [hash(raw(it)) for it in loaded] == [hash(raw(tensors[name])) for name in names]
    assert bytes_read(ferry) == 64 * MIB and is_mapped(loaded[0], path)
    assert type(safe_open(path, "pt")) is safetensors.safe_open
    assert order == "shuffled" or traffic(ferry, "read", "transfers") < 64 * 0.75
    assert isinstance(file, safe_open) and isinstance(safetensors.safe_open(path, "pt"), safe_open)


@pytest.mark.parametrize(
    ("names", "most"), [(LAYERS[::2], 32), (LAYERS[:1], 1), (LAYERS[16:48], 40), (LAYERS[::-3], 22)]
)
def test_what_a_rank_never_asks_for_is_hardly_read(ferry, model, names, most):
    file = safe_open(model[0], "pt")
    for name in names:
        file.get_tensor(name)
    read = bytes_read(ferry) / MIB
    assert len(names) <= read <= most and (read > len(names)) == (most > len(names))


def test_reading_ahead_stays_within_one_budget_for_all_files(ferry, model, monkeypatch):
    monkeypatch.setattr(_read_ahead, "BUDGET_BYTES", 6 * MIB)
    os.link(model[0], twin := model[0].with_name("twin"))
    monkeypatch.setattr(_fetching.Source, "read_count", lambda *_: 0)
    files = [safe_open(it, "pt") for it in (model[0], twin)]
    for file in files:
        for name in LAYERS[:40]:
            file.get_tensor(name)
    assert 80 * MIB < bytes_read(ferry) <= 86 * MIB
    del files, file
    assert not _read_ahead._held


def test_a_ranks_rows_are_read_alone_and_its_columns_with_their_rows(ferry, model):
    path, tensors = model
    file = safe_open(path, "pt")
    for name in LAYERS[:32]:
        assert raw(file.get_slice(name)[256:, :]) == raw(tensors[name][256:])
    assert bytes_read(ferry) == 16 * MIB
    columns = file.get_slice(LAYERS[40])[:, :256]
    assert is_mapped(columns, path) and raw(columns) == raw(tensors[LAYERS[40]][:, :256])
    assert bytes_read(ferry) == 17 * MIB


def outcome(read):
    try:
        tensor = read()
    except BaseException as error:
        return type(error), str(error)
    alignment = tensor.numel() and tensor.data_ptr() % 64
    return tensor.dtype, tensor.shape, tensor.device, alignment, hash(raw(tensor.cpu().flatten().repeat(1)))


def test_any_index_gives_the_result_or_the_error_of_the_library(folder, device):
    tensors = {
        "cube": random_tensor(1, 6 * MIB, torch.bfloat16).view(6, 512, -1),
        "scalar": torch.tensor(2.0),
    }
    tensors |= {"empty": torch.empty(0, 3), "flags": random_tensor(2, MIB + 3) > 7}
    safetensors.torch.save_file(tensors, path := folder / "m")
    evict(path)
    ours, stock, generator = (
        safe_open(path, "pt", device),
        safetensors.safe_open(path, "pt", device),
        random.Random(1),
    )
    assert isinstance(ours, _lazy.LazyFile) and ours.keys() == stock.keys()
    choices = [..., slice(None), 0, 5, 6, -1, slice(2, 5), slice(3, 900), slice(4, 2), slice(0, 256)]
    # The double cannot run the kernels that the other indexes need.
    choices = (
        choices + [None, slice(0, 4, 2), slice(-2, None), [1], True, "x"] if device == "cpu" else choices
    )
    for _ in range(300):
        name = generator.choice(["cube"] * 5 + [*tensors, "missing"])
        index = tuple(generator.choices(choices, k=generator.randrange(5 if device == "cpu" else 2)))
        index = index[0] if len(index) == 1 and generator.random() < 0.5 else index
        _fetching._read_counts.clear()
        results = [outcome(lambda: it.get_slice(name)[index]) for it in (ours, stock)]  # noqa: B023
        assert results[0] == results[1], (name, index)
    for is_closed in False, True:
        for name in *tensors, "missing", 1:
            assert len({outcome(lambda: it.get_tensor(name)) for it in (ours, stock)}) == 1  # noqa: B023
        if not is_closed:
            ours.__exit__(None, None, None), stock.__exit__(None, None, None)


@pytest.mark.gpu
@pytest.mark.parametrize("why", [None, "other ranks", "a slow drive", "a second read"])
def test_a_gpu_is_filled_through_the_page_cache_only_where_that_serves_the_job_better(
    model, monkeypatch, why
):
    path, tensors = model
    if why == "other ranks":
        # The host's daemon would share the reads instead.
        monkeypatch.delenv("GPUFERRY_SOCKET")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    elif why == "a slow drive":
        monkeypatch.setattr(_fetching, "_SLOW_RATE", 1e15)
        monkeypatch.setattr(_fetching, "_direct_reads", {path.stat().st_dev: (1 << 30, 1e8)})
    elif why:
        list(map(safe_open(path, "pt", "cuda:0").get_tensor, LAYERS))
    before = bytes_read(ferry := gpuferry.default_client())
    loaded = list(map(safe_open(path, "pt", "cuda:0").get_tensor, LAYERS))
    assert bytes_read(ferry) - before == 64 * MIB and all(it.is_cuda for it in loaded)
    assert (type(safe_open(path, "pt")) is safetensors.safe_open) == bool(why)
    assert raw(loaded[-1]) == raw(tensors[LAYERS[-1]])


@pytest.mark.gpu
def test_the_hosts_daemon_shares_a_ranks_reads_without_the_page_cache(model, monkeypatch):
    path, tensors = model
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    # A local file is shared only once it is a second old.
    time.sleep(1.1)
    loaded = list(map(safe_open(path, "pt", "cuda:0").get_tensor, LAYERS))
    assert type(safe_open(path, "pt")) is _lazy.LazyFile
    assert raw(loaded[-1]) == raw(tensors[LAYERS[-1]])


@pytest.mark.parametrize("change", ["replace", "delete", "fork", "lose the daemon"])
def test_an_open_file_keeps_giving_its_own_bytes(daemon, model, monkeypatch, change):
    monkeypatch.setenv("GPUFERRY_RECONNECT_SECONDS", "0")
    gpuferry.default_client().close()
    path, tensors = model
    file = safe_open(path, "pt")

    def is_right(names):
        return all(raw(file.get_tensor(name)) == raw(tensors[name]) for name in names)

    assert is_right(LAYERS[:32])
    if change == "replace":
        safetensors.torch.save_file(
            {name: torch.ones(512, 512) for name in LAYERS}, f"{path}.new", file.metadata()
        )
        os.replace(f"{path}.new", path)
    elif change == "delete":
        path.unlink()
    elif change == "fork":
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)
                os._exit(not is_right(LAYERS[32:]))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    else:
        daemon.kill()
    assert is_right(LAYERS[32:])
    if change == "lose the daemon":
        daemon.start()


def test_damaged_files_and_bad_arguments_raise_the_errors_of_the_library(model):
    path = model[0]
    (short := path.with_name("short")).write_bytes(path.read_bytes()[:-1])
    evict(short), evict(path)
    for arguments in (
        (short, "pt"),
        (path, "x"),
        (path, "pt", "x"),
        (f"{path}x", "pt"),
        (path.parent, "pt"),
        (1, "pt"),
    ):
        ours, stock = (outcome(lambda: it(*arguments)) for it in (safe_open, safetensors.safe_open))  # noqa: B023
        assert ours == stock


def test_a_save_gives_the_bytes_or_the_error_of_the_library(ferry, folder, device):
    large = random_tensor(1, 5 * MIB + 2, torch.bfloat16).to(device)
    tensors = {"b": large, "é": torch.arange(3), "a": torch.tensor(True), "none": torch.empty(0)}
    for save, name in (save_file, "ours"), (safetensors.torch.save_file, "stock"):
        save(tensors, folder / name, metadata={"format": "pt"})
    assert hash((folder / "ours").read_bytes()) == hash((folder / "stock").read_bytes())
    assert traffic(ferry, "write") == (folder / "ours").stat().st_size

    refused = (
        {"a": large, "b": large[1:]},
        {"a": large[::2], "b": large.clone()},
        {"a": large, 1: torch.ones(1)},
        [],
    )
    cases = [(it, folder / "f") for it in refused] + [
        (tensors, folder / "f", {"a": 1}),
        (tensors, folder / "no/f"),
    ]
    for arguments in cases:
        ours, stock = (outcome(lambda: it(*arguments)) for it in (save_file, safetensors.torch.save_file))  # noqa: B023
        assert ours[0] is stock[0]
