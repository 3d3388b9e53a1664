"""Against the safetensors library, in both directions, on the host and on a GPU."""

import json
import os
import random
import struct
import weakref

import gpuferry.safetensors as ours
import pytest
import safetensors.torch as theirs
import torch
from generated_files import DTYPES, STORED, tensor_of
from safetensors import SafetensorError, safe_open
from support import MIB, evict, noise, raw, traffic

pytestmark = pytest.mark.usefixtures("daemon")


def summary(tensors):
    return {name: (tensor.dtype, tuple(tensor.shape), raw(tensor)) for name, tensor in tensors.items()}


def put(path, header, data, padding=0):
    text = (header if isinstance(header, str) else json.dumps(header)).encode() + b" " * padding
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize("seed", range(4))
def test_random_files_round_trip_in_both_directions(folder, device, seed):
    choose, tensors = random.Random(seed), {}
    for index, dtype in enumerate(DTYPES * 2):
        shape = choose.choices([0, 1, 2, 3, 17, 64, 129], [1, 3, 3, 3, 3, 3, 3], k=choose.randrange(4))
        tensors[f'层.{index}"\n'] = tensor_of(index, shape + [2] * (STORED[dtype] == "F4"), dtype)
    theirs.save_file(tensors, folder / "theirs", {"seed": str(seed)})
    loaded = ours.load_file(folder / "theirs", device)
    assert summary(loaded) == summary(tensors)
    assert {str(tensor.device) for tensor in loaded.values()} == {device}

    ours.save_file(loaded, "data:ours", {"seed": str(seed)})
    assert summary(theirs.load_file(folder / "ours")) == summary(tensors)
    with ours.safe_open("data:ours", "pt", device) as file, safe_open(folder / "ours", "pt") as reference:
        assert (file.keys(), file.metadata()) == (reference.keys(), {"seed": str(seed)})
        assert summary({name: file.get_tensor(name) for name in file.offset_keys()}) == summary(tensors)


@pytest.mark.parametrize("padding", range(8))
def test_tensors_are_aligned_wherever_their_data_starts(folder, padding):
    header, data = {}, b""
    for name, dtype, size, count in (
        ("a", "U8", 1, 3),
        ("b", "F64", 8, 200_000),
        ("c", "I8", 1, 70_001),
        ("d", "F32", 4, 5),
    ):
        header[name] = entry(dtype, [count], len(data), len(data) + size * count)
        data += noise(count, size * count)
    loaded = ours.load_file(put(folder / "f", header, data, padding), cached=False)
    assert b"".join(map(raw, loaded.values())) == data
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in loaded.values())


def test_what_torch_has_no_dtype_for_loads_as_bytes(folder):
    header = {
        "a": entry("F6_E2M3", [2, 4], 0, 6),
        "b": entry("F6_E3M2", [4], 6, 9),
        "c": entry("F4", [2, 3], 9, 12),
    }
    loaded = ours.load_file(put(folder / "f", header, bytes(range(12))))
    assert [tensor.tolist() for tensor in loaded.values()] == [[0, 1, 2, 3, 4, 5], [6, 7, 8], [9, 10, 11]]


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"w": entry("F32", [1000, 1000], 0, 4)}, 4, "'w' is F32.*takes 4000000 bytes, and has 4"),
        ({"w": entry("U8", [4], 0, 4), "v": entry("U8", [4], 2, 6)}, 6, "'v' overlaps 'w'"),
        ({"w": entry("U8", [4], 2, 6)}, 6, "before tensor 'w'"),
        ({"v": entry("U8", [4], 0, 4), "w": entry("U8", [4], 4, 8)}, 7, "'w' ends at byte"),
        ({"w": entry("U8", [4], 0, 4)}, 5, "follow tensor 'w'"),
        ({"w": entry("F128", [1], 0, 16)}, 16, "'w' has the unknown dtype"),
        ({"w": entry("U8", [-2, -2], 0, 4)}, 4, "'w' needs"),
        ({"w": entry("U8", [True], 0, 1)}, 1, "'w' needs"),
        ({"w": entry("U8", [0, 1 << 62, 1 << 62], 0, 0)}, 0, "'w' has a shape"),
        ({"w\x1b[2J": 5}, 0, r"'w\\x1b\[2J' needs"),
        ('{"w": 1, "w": 2}', 0, "'w' is given twice"),
        ({"__metadata__": {"a": 1}}, 0, "__metadata__"),
        ("[" * 100_000, 0, "not valid JSON"),
        ("[]", 0, "not a JSON object"),
    ],
    ids=range(14),
)
def test_a_damaged_file_is_refused_by_name(folder, header, size, words):
    with pytest.raises(SafetensorError, match=f"damaged.bin.*{words}"):
        ours.load_file(put(folder / "damaged.bin", header, bytes(size)))


def test_a_file_cut_anywhere_is_refused(folder):
    ours.save_file({"w": tensor_of(1, [3]), "v": tensor_of(2, [2])}, folder / "f")
    whole = (folder / "f").read_bytes()
    for data in [whole[:end] for end in range(len(whole))] + [b"\xff" * 100, b"version https://git-lfs"]:
        (folder / "f").write_bytes(data)
        with pytest.raises(SafetensorError):
            ours.load_file(folder / "f")
    (folder / "f").write_bytes(whole)
    with ours.safe_open(folder / "f") as file, pytest.raises(SafetensorError, match="cut short.*'w'"):
        os.truncate(folder / "f", len(whole) - 1)
        file.get_tensors()


@pytest.fixture
def sharded(folder):
    """Laid out like a Hugging Face cache."""
    tensors = {f"layer{index}": tensor_of(index, [10, 7, 3000]) for index in range(6)}
    snapshot = folder / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (folder / "blobs").mkdir()
    files = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for index, file in enumerate(set(files.values())):
        theirs.save_file(
            {name: tensors[name] for name in files if files[name] == file}, folder / f"blobs/{index}"
        )
        (snapshot / file).symlink_to(f"../../blobs/{index}")
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return snapshot, tensors


def test_a_sharded_model_loads_from_its_folder_or_index(sharded):
    snapshot, tensors = sharded
    index = snapshot / "model.safetensors.index.json"
    for path in snapshot, index, "data:snapshots/abc":
        assert summary(ours.load_file(path)) == summary(tensors)
    with pytest.raises(SafetensorError, match="does not contain tensor 'layer9'"):
        ours.load_file(snapshot, keys=["layer1", "layer9"])
    text = index.read_text()
    index.write_text(text.replace('"layer0"', '"ghost"'))
    with pytest.raises(SafetensorError, match="00001-of-00003.*'ghost'"):
        ours.load_file(snapshot)
    index.unlink()
    assert summary(ours.load_file(snapshot)) == summary(tensors)

    (snapshot / "model-00001-of-00003.safetensors").unlink()
    with pytest.raises(SafetensorError, match="2 of the 3 files"):
        ours.load_file(snapshot)
    index.write_text(text)
    assert summary(ours.load_file(snapshot, keys=["layer4"])) == summary({"layer4": tensors["layer4"]})
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        ours.load_file(snapshot)


@pytest.mark.parametrize("ranks", [2, 6])
def test_each_rank_gets_its_chunk_and_reads_no_more(ferry, sharded, device, ranks):
    snapshot, tensors = sharded
    split = {"layer0": 0, "layer1": 1, "layer2": -1, "layer3": None}
    for rank in range(ranks):
        # Where the page cache cannot be asked, as under gVisor, the default would add a trial of gds.
        loaded, expected = (
            ours.load_file(
                snapshot, device, split=split, rank=rank, world_size=ranks, cached=True, backend="pread"
            ),
            dict(tensors),
        )
        for name, dimension in list(split.items())[:3]:
            expected[name] = (
                *tensors[name].chunk(ranks, dimension),
                *[tensors[name].narrow(dimension, 0, 0)] * ranks,
            )[rank]
        assert summary(loaded) == summary(expected)
    assert traffic(ferry, "read") == (3 + 3 * ranks) * tensors["layer0"].nbytes + 3 * ranks * 65536


def test_slices_match_indexing(folder):
    tensor, choose = torch.arange(5 * 6 * 7 * 800).view(5, 6, 7, 800), random.Random(1)
    theirs.save_file({"t": tensor}, folder / "f")
    items = [
        0,
        -1,
        3,
        slice(None),
        slice(None),
        slice(1, 4),
        slice(-3, None),
        slice(0, 5, 2),
        slice(3, 3),
        None,
    ]
    with ours.safe_open(folder / "f", framework="np") as file:
        lazy = file.get_slice("t")
        assert (lazy.get_shape(), lazy.get_dtype()) == ([5, 6, 7, 800], "I64")
        indexes = [tuple(choose.choices(items, k=choose.randrange(5))) for _ in range(200)]
        for index in [*indexes, (..., slice(5, 9)), (1, ..., 2), [0, 2], 4]:
            assert torch.equal(torch.from_numpy(lazy[index]), tensor[index]), index
        with pytest.raises(IndexError):
            lazy[5]


def test_existing_tensors_are_filled_in_place(folder, device):
    stored = {"a": tensor_of(1, [300, 500]), "half": torch.randn(4, 6).half(), "strided": torch.randn(4, 6)}
    theirs.save_file(stored | {"extra": torch.ones(1)}, folder / "f")
    tied = torch.zeros(300, 500).to(device)
    targets = {
        "a": tied,
        "tied": tied,
        "half": torch.zeros(4, 6),
        "strided": torch.zeros(6, 4).t(),
        "own": torch.zeros(1),
    }
    with pytest.raises(RuntimeError, match=r"missing \['own'\], unexpected \['extra'\]"):
        ours.load_model(targets, folder / "f")
    with pytest.raises(RuntimeError, match="'strided' needs memory of shape"):
        ours.load_model(targets | {"strided": torch.zeros(24)}, folder / "f", strict=False)
    assert not any(raw(tied))
    assert ours.load_model(targets, folder / "f", strict=False) == (["own"], ["extra"])
    assert raw(tied) == raw(stored["a"])
    assert all(torch.equal(targets[name], stored[name].float()) for name in ("half", "strided"))


def test_a_module_with_hooks_or_tied_views_loads_as_the_library_loads_it(folder):
    def module(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        model.register_buffer("row", model[0].weight.data[1])
        return model

    theirs.save_model(module(1), folder / "f")
    hooked = module(2)
    hooked._register_load_state_dict_pre_hook(
        lambda state, *rest: state.update({"0.bias": state["0.bias"] + 1})
    )
    for model, bias in (module(2), module(1)[0].bias), (hooked, module(1)[0].bias + 1):
        assert ours.load_model(model, folder / "f") == ([], [])
        assert torch.equal(model.row, module(1).row) and torch.equal(model[0].bias, bias)


def test_an_open_file_works_in_forked_workers_and_a_slice_after_the_block(folder):
    theirs.save_file({"t": torch.arange(8)}, folder / "f")
    with ours.safe_open(folder / "f") as file:
        lazy = file.get_slice("t")
    theirs.save_file({"t": torch.zeros(8)}, folder / "new")
    os.replace(folder / "new", folder / "f")
    loader = torch.utils.data.DataLoader(
        lazy, sampler=range(8), num_workers=2, multiprocessing_context="fork"
    )
    assert torch.cat(list(loader)).tolist() == lazy[:].tolist() == list(range(8))


@pytest.mark.parametrize("count", [MIB // 2, 5 * MIB // 4])
def test_the_iterator_stays_within_its_cap(folder, monkeypatch, count):
    tensors = {f"{index:02}": tensor_of(index, [count]) for index in range(20)}
    theirs.save_file(tensors, folder / "f")
    evict(folder / "f")
    alive, peaks, alloc = weakref.WeakSet(), [], ours.default_client().alloc

    def counting_alloc(nbytes):
        alive.add(buffer := alloc(nbytes))
        peaks.append(sum(map(len, list(alive))))
        return buffer

    monkeypatch.setattr(ours.default_client(), "alloc", counting_alloc)
    names = [
        name
        for name, it in ours.iter_tensors(folder / "f", memory_limit=16 * MIB)
        if raw(it) == raw(tensors[name])
    ]
    assert names == list(tensors) and 4 * MIB < max(peaks) <= 16 * MIB + 65536


def test_a_refused_save_leaves_the_old_file(folder):
    grid = torch.arange(6.0).view(2, 3)
    ours.save_file({"a": grid, "tied": grid, "turned": grid.t()}, folder / "f")
    for tensors, metadata in (
        ({"a": 1}, None),
        ({"a": grid.to_sparse()}, None),
        ({"a": grid}, {"n": 1}),
        ({"a": grid.cdouble()}, None),
    ):
        with pytest.raises(ValueError):
            ours.save_file(tensors, folder / "f", metadata)
    assert summary(theirs.load_file(folder / "f")) == summary({"a": grid, "tied": grid, "turned": grid.t()})
    assert os.listdir(folder) == ["f"]
