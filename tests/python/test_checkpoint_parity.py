"""`Writer` and `Reader` against the installed PyTorch's own, on generated cases.

GPUFERRY_TEST_CASES sets the number of cases, and GPUFERRY_TEST_SEED the first seed.
"""

import collections
import dataclasses
import io
import logging
import os
import shutil
from collections.abc import Mapping

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_cases import SUBCLASSES, Case, Marked, Stateful, TwoTensor
from gpuferry.checkpoint import Reader, Writer
from gpuferry.checkpoint._locating import locate
from support import raw, stored_items
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.tensor import DTensor, init_device_mesh

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.filterwarnings("ignore")]

CASES = int(os.environ.get("GPUFERRY_TEST_CASES", 100))
FIRST_SEED = int(os.environ.get("GPUFERRY_TEST_SEED", 0))


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # PyTorch logs a traceback for every load without collectives.
    logging.disable(logging.ERROR)
    with torch.serialization.safe_globals(SUBCLASSES):
        yield init_device_mesh("cpu", (1,))
    logging.disable(logging.NOTSET)
    dist.destroy_process_group()


@dataclasses.dataclass(eq=False)
class Raised:
    """Equal to another if its class is the other's, or derives from it. Put stock's on the right."""

    is_wrapped: bool
    kind: type
    text: str

    def __eq__(self, other):
        return (
            type(other) is Raised
            and self.is_wrapped == other.is_wrapped
            and issubclass(self.kind, other.kind)
        )


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except dcp.CheckpointException as wrapper:
        [(error, _)] = wrapper.failures.values()
        return Raised(True, type(error), str(error)[:200])
    except Exception as error:
        return Raised(False, type(error), str(error)[:200])


def summary(value, exact):
    """A value that compares by ==. Without `exact`, what a stager may change does not count."""
    if isinstance(value, Stateful):
        return value.loads, summary(value.state, exact)
    if isinstance(value, ShardedTensor):
        return [summary(shard.tensor, exact) for shard in value.local_shards()]
    if isinstance(value, (DTensor, TwoTensor)):
        parts = [value._local_tensor] if isinstance(value, DTensor) else [value.a, value.b]
        return type(value), summary(parts, exact)
    if isinstance(value, torch.Tensor):
        kind = torch.Tensor if type(value) is Marked and not exact else type(value)
        about = kind, value.dtype, value.shape, value.device, value.layout, exact and value.requires_grad
        if value.is_meta or not value.numel():
            return about
        data = value.int_repr() if value.is_quantized else value.detach().to_dense().cpu()
        data = data.as_subclass(torch.Tensor).resolve_conj().resolve_neg().contiguous()
        data = data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
        # Autograd sees a change through the version.
        return about, hash(data), not value.is_inference() and value._version > 0
    if isinstance(value, Mapping):
        kind = type(value) if exact else isinstance(value, dict)
        return kind, {key: summary(item, exact) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value) if exact else isinstance(value, list), [summary(item, exact) for item in value]
    return value.getvalue() if isinstance(value, io.BytesIO) else value


def with_path(case, kind, path, *positional, **keywords):
    """A writer or reader, and the keywords that complete its path."""
    path = case.path_type(path)
    storage = kind(path if case.path_by == "argument" else "unused", *positional, **keywords)
    if case.path_by == "reset":
        storage.reset(path)
    return storage, {"checkpoint_id": path} if case.path_by == "checkpoint_id" else {}


def save(case, kind, path, mode):
    options = {"no_dist": case.no_dist, "use_collectives": case.use_collectives}
    if case.has_earlier:
        dcp.save({"a": torch.ones(9), "old": 1}, storage_writer=dcp.FileSystemWriter(path), **options)
    writer, more = with_path(case, kind, path, *case.positional, **case.keywords)
    options |= more | {"storage_writer": writer, "planner": case.save_planner()}
    state = case.state("save")
    if mode == "sync":
        metadata = dcp.save(state, **options)
    else:
        stager = BlockingAsyncStager() if mode == "own stager" else None
        metadata = dcp.async_save(state, async_stager=stager, **options).result()
    assert (metadata.storage_meta.checkpoint_id, metadata.storage_meta.save_id) == (path, writer.save_id)
    return metadata


def described(case, metadata):
    """What a save's metadata says, apart from the names of files and the places in them."""
    if isinstance(metadata, Raised):
        return metadata
    files = collections.defaultdict(set)
    for index, place in metadata.storage_data.items():
        files[place.relative_path].add((index, tuple(place.transform_descriptors or ())))
    items = {}
    for name, item in metadata.state_dict_metadata.items():
        if case.mode == "async" and (properties := getattr(item, "properties", None)):
            # The other properties describe the copy, which each stager lays out as it likes.
            item = item.size, item.chunks, properties.dtype, properties.layout
        items[name] = item
    return items, metadata.planner_data, metadata.version, set(map(frozenset, files.values()))


def load(case, kind, path):
    reader, options = with_path(case, kind, path, *[case.registry] if case.registry else [])
    state, planner = case.state("load"), case.load_planner()
    dcp.load(state, storage_reader=reader, planner=planner, no_dist=case.no_dist, **options)
    # The stock stager turns subclasses into their bases, and `Writer` keeps those of containers.
    return summary([state, getattr(planner, "log", None)], exact=case.mode == "sync")


def compare(case, folder, seen):
    """Yields each difference."""
    stock = attempt(save, case, dcp.FileSystemWriter, folder / "stock", case.mode)
    ours = attempt(save, case, Writer, folder / "ours", case.mode)
    if case.mode == "async" and isinstance(stock, Raised) and not stock.is_wrapped and ours != stock:
        # The stock stager cannot copy this state. `Writer` can, and then does as a synchronous save would.
        seen["only ours can stage"] += 1
        shutil.rmtree(folder / "stock", ignore_errors=True)
        stock = attempt(save, case, dcp.FileSystemWriter, folder / "stock", "sync")
    if case.mode == "async" and case.has_user_dict and type(ours) is type(stock) is Raised:
        # The stock stager does not look inside a UserDict, and so meets a bad tensor later.
        ours = ours if ours.is_wrapped else stock
    if case.settings.get("thread_count", 1) > 1 and type(ours) is type(stock) is Raised and ours != stock:
        # If two files fail in different ways, either thread may report first.
        seen["two errors raced"] += 1
        ours = stock if ours.is_wrapped and stock.is_wrapped else ours
    if described(case, ours) != described(case, stock):
        yield "save", described(case, ours), described(case, stock)
        return
    if isinstance(stock, Raised):
        seen["failed save"] += 1
        return
    by_stock = {}
    for writer, metadata in ("stock", stock), ("ours", ours):
        if case.damage:
            case.spoil(folder / writer, metadata)
        by_stock[writer] = attempt(load, case, dcp.FileSystemReader, folder / writer)
        if (by_us := attempt(load, case, Reader, folder / writer)) != by_stock[writer]:
            yield f"load of {writer}", by_us, by_stock[writer]
    # The two writers' bytes lie at different places, so the same damage hits different things.
    if isinstance(by_stock["stock"], Raised) and "subclass Marked" in by_stock["stock"].text:
        seen["only ours stores a subclass as a plain tensor"] += 1
    elif not case.damage and by_stock["ours"] != by_stock["stock"]:
        yield "stock's load of ours", by_stock["ours"], by_stock["stock"]
    seen["failed load" if isinstance(by_stock["stock"], Raised) else "loaded"] += 1


def first_difference(ours, stock):
    if type(ours) is type(stock) is dict and ours.keys() == stock.keys():
        ours, stock = list(ours.items()), list(stock.items())
    if type(ours) is type(stock) and type(ours) in (list, tuple) and len(ours) == len(stock):
        return next(first_difference(*pair) for pair in zip(ours, stock) if pair[0] != pair[1])
    return f"{ours!r:.200}, and stock gives {stock!r:.200}"


@pytest.mark.timeout(300 + CASES)
def test_generated_cases_give_the_results_of_stock(folder, mesh):
    differences, seen = [], collections.Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + CASES):
        case = Case(seed, mesh)
        # A fault in the generator must not count as an error on which both sides agree.
        summary([case.state("save"), case.state("load")], exact=True)
        for what, ours, stock in compare(case, folder / "case", seen):
            differences.append(f"GPUFERRY_TEST_SEED={seed}, {what}: {first_difference(ours, stock)}")
        shutil.rmtree(folder / "case", ignore_errors=True)
    print(dict(seen))
    assert not differences, "\n".join(differences)
    assert CASES < 100 or (seen["loaded"] > CASES / 3 and seen["failed load"] and seen["failed save"])


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_with_any_byte_damaged_the_fast_path_reads_what_torch_load_does_or_declines(folder, writer):
    dcp.save({"t": torch.arange(6.0).view(2, 3)}, storage_writer=writer(folder))
    [(_, whole)], taken = stored_items(folder), 0
    with open(os.memfd_create("item"), "wb") as file:
        for at in range(len(whole)):
            for bit in range(8) if CASES > 100 else [at % 8]:
                (item := bytearray(whole))[at] ^= 1 << bit
                os.pwrite(file.fileno(), item, 0)
                if stored := locate(file.fileno(), 0, len(item)):
                    tensor, taken = torch.load(io.BytesIO(item), weights_only=True), taken + 1
                    ours = stored.dtype, stored.shape, item[stored.offset :][:24]
                    assert ours == (tensor.dtype, tensor.shape, raw(tensor)), (at, bit)
    assert taken > 24
