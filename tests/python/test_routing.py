"""Which way the integrations send GPU tensors: as their caller names, and when several ranks load."""

import dataclasses
import os
from collections import Counter

import gpuferry
import gpuferry.safetensors as ours
import pytest
import safetensors.torch as theirs
import torch
import torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader, Writer
from support import (
    MIB,
    NEEDS_GDS,
    NEEDS_TWO_GPUS,
    WAYS,
    Daemon,
    evict,
    has_gds,
    needs_double,
    raw,
    routes,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

ON_GPU, ON_HOST = 12 * MIB, 400_000
# What a rank reads to find out whether a file goes by gds.
TRIAL = 256 << 10


def tensors(seed, device="cuda"):
    torch.manual_seed(seed)
    return {
        "rows": torch.randn(2048, 1024).to(device),
        "columns": torch.randn(1024, 1024).to(device),
        "empty": torch.randn(0).to(device),
        "host": torch.randn(100_000),
    }


def plain(state):
    return {name: raw(tensor) for name, tensor in state.items()}


@pytest.fixture(params=WAYS)
def way(request, ferry, folder):
    if request.param == "gds" and not has_gds(ferry, folder):
        pytest.skip(NEEDS_GDS)
    return request.param


def test_safetensors_take_the_named_way_for_gpu_tensors_only(ferry, folder, way):
    options, expected, path = WAYS[way], plain(tensors(1)), folder / "f"
    with routes(ferry) as moved:
        ours.save_file(tensors(1), path, **options)
    assert plain(theirs.load_file(path)) == expected
    assert moved == Counter(host=path.stat().st_size - ON_GPU) + Counter({way: ON_GPU})

    def fill():
        ours.load_model(target := tensors(2), path, **options)
        return target

    def open_lazily():
        with ours.safe_open(path, device="cuda", **options) as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}

    for load in (
        fill,
        open_lazily,
        lambda: ours.load_file(path, "cuda", **options),
        lambda: dict(ours.iter_tensors(path, "cuda", **options)),
    ):
        with routes(ferry) as moved:
            assert plain(load()) == expected
        assert moved[way] >= ON_GPU and moved.keys() == {way, "host"}
    assert plain(ours.load_file(path, "cpu", **options)) == expected


def test_checkpoints_take_the_named_way_for_gpu_tensors_only(ferry, folder, way):
    with routes(ferry) as saved:
        dcp.save(tensors(1), storage_writer=Writer(folder, **WAYS[way]))
    with routes(ferry) as loaded:
        dcp.load(target := tensors(2), storage_reader=Reader(folder, **WAYS[way]))
    assert plain(target) == plain(tensors(1))
    assert all(moved[way] >= ON_GPU and moved.keys() == {way, "host"} for moved in (saved, loaded))
    dcp.async_save(tensors(3), storage_writer=Writer(folder, **WAYS[way])).result()
    dcp.load(target, storage_reader=dcp.FileSystemReader(folder))
    assert plain(target) == plain(tensors(3))


def test_an_unknown_route_or_copier_is_refused_at_once(daemon, folder):
    for options in {"route": "fast"}, {"copy": "nobody"}:
        for start in Writer, Reader, ours.load_file, ours.safe_open:
            with pytest.raises(ValueError, match="give one of auto"):
                start(folder / "f", **options)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason=NEEDS_TWO_GPUS)
def test_tensors_on_two_gpus_are_saved_by_the_named_route(ferry, folder):
    state = tensors(1) | {"columns": tensors(1, "cuda:1")["columns"]}
    with routes(ferry) as moved:
        ours.save_file(state, folder / "f", route="staged")
        dcp.save(state, storage_writer=Writer(folder, route="staged"))
    dcp.load(target := tensors(2, "cpu"), storage_reader=dcp.FileSystemReader(folder))
    assert plain(target) == plain(theirs.load_file(folder / "f")) == plain(state)
    assert moved["staged"] == 2 * ON_GPU


class SharedReader(Reader):
    """It plans as if a second rank wanted every item too."""

    def prepare_global_plan(self, plans):
        return super().prepare_global_plan([*plans, dataclasses.replace(plans[0])])[:1]


@pytest.fixture(params=["world_size", "siblings", "checkpoint"])
def load_as_a_rank(request, folder, monkeypatch):
    """Loads a file that is cold or warm, and returns how many bytes were asked of the page cache."""
    if request.param == "checkpoint":
        dcp.save(tensors(1, "cpu"), storage_writer=dcp.FileSystemWriter(folder))
        [path] = folder.glob("*.distcp")
    else:
        theirs.save_file(tensors(1, "cpu"), path := folder / "f")
    if request.param == "siblings":
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    def load(device="cuda", is_warm=False, **options):
        target, client, cached = tensors(2, device), gpuferry.default_client(), []
        path.read_bytes() if is_warm else evict(path)

        def submit(file, ranges, names, stream=None, tuning=None, is_cached=False, copy="auto", **more):
            cached.extend(it[1][1] for it in ranges if is_cached)
            return gpuferry.Client._submit(
                client, file, ranges, names, stream, tuning, is_cached, copy, **more
            )

        monkeypatch.setattr(client, "_submit", submit)
        if request.param == "checkpoint":
            dcp.load(target, storage_reader=SharedReader(folder, **options))
        else:
            ranks = {"world_size": 2} if request.param == "world_size" else {}
            ours.load_model(target, path, **options, **ranks)
        assert plain(target) == plain(tensors(1, "cpu"))
        return sum(cached)

    return load


def test_several_ranks_load_gpu_tensors_by_gds(ferry, folder, load_as_a_rank):
    if not has_gds(ferry, folder):
        pytest.skip(NEEDS_GDS)
    with routes(ferry) as moved:
        assert load_as_a_rank() == ON_HOST
    assert moved["gds"] == ON_GPU + TRIAL


def test_several_ranks_keep_the_page_cache_where_gds_is_not_wanted(daemon, load_as_a_rank, monkeypatch):
    for options in {"device": "cpu"}, {"cached": True}, {"copy": "client"}, {"route": "staged"}:
        assert load_as_a_rank(**options) == ON_GPU + ON_HOST, options
    assert load_as_a_rank(cached=False) == 0
    monkeypatch.setenv("GPUFERRY_COPY", "client")
    assert load_as_a_rank() == ON_GPU + ON_HOST


def test_several_ranks_read_a_resident_file_from_the_page_cache(ferry, folder, load_as_a_rank):
    (folder / "trial").write_bytes(b"resident")
    expected = ON_GPU + ON_HOST
    with open(folder / "trial", "rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            # This filesystem does not say what is in the cache, so every file counts as cold.
            expected = ON_HOST if has_gds(ferry, folder) else expected
    assert load_as_a_rank(is_warm=True) == expected


@needs_double
@pytest.mark.parametrize("host", [{"CUDA_DOUBLE_GDS": "compat"}, {"CUDA_DOUBLE_IMPORTS": "none"}], ids=str)
def test_several_ranks_keep_the_page_cache_on_a_host_without_gds(folder, load_as_a_rank, monkeypatch, host):
    with Daemon(folder, **host) as daemon:
        monkeypatch.setenv("GPUFERRY_SOCKET", daemon.socket)
        with gpuferry.default_client():
            assert load_as_a_rank() == ON_GPU + ON_HOST


def test_a_ranks_rows_go_by_gds_beside_its_columns(ferry, folder):
    if not has_gds(ferry, folder):
        pytest.skip(NEEDS_GDS)
    whole = tensors(1, "cpu")
    theirs.save_file(whole, folder / "f")
    evict(folder / "f")
    split = {"rows": 0, "columns": 1}
    with routes(ferry) as moved:
        loaded = ours.load_file(folder / "f", "cuda", keys=split, split=split, rank=1, world_size=2)
    assert plain(loaded) == {name: raw(whole[name].chunk(2, split[name])[1]) for name in split}
    assert moved["gds"] == 4 * MIB + TRIAL
