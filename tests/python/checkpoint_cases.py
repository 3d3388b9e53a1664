"""Generates states, arguments, planners and damage for test_checkpoint_parity.py. A seed fixes them all."""

import collections
import dataclasses
import io
import itertools
import math
import random
import re

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import DTensor, Replicate
from torch.testing._internal.two_tensor import TwoTensor

QUANTIZED = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
DTYPES = sorted({it for it in vars(torch).values() if isinstance(it, torch.dtype)} - {*QUANTIZED}, key=str)
COMMON = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool]
# The rest are mere names for bits, and PyTorch refuses to save most of them.
FULLY_SUPPORTED = [it for it in DTYPES if not re.search(r"int[1-7]$|bits", str(it))]
SHAPES = [(), (0,), (3, 0, 2), (1,), (1, 1), (7,), (4, 6), (2, 3, 4), (2, 3, 2, 2), (70_001,), (130, 257)]
Point = collections.namedtuple("Point", "x y")


class Marked(torch.Tensor):
    """A subclass that changes nothing."""


class Doubling(torch.Tensor):
    """A subclass that doubles what is copied from or to it."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            with torch._C.DisableTorchFunctionSubclass():
                return args[0].copy_(args[1] + args[1])
        return super().__torch_function__(function, types, args, kwargs)


SUBCLASSES = [Marked, Doubling, TwoTensor]


@dataclasses.dataclass
class Settings:
    rate: float


class Attributes(dict):
    """A dict that `copy` cannot copy."""

    __getattr__ = dict.__getitem__


class Stateful:
    def __init__(self, state):
        self.state, self.loads = state, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.loads = state, self.loads + 1


class InvertingStream(io.RawIOBase):
    """`output` must be in no reference cycle. The garbage collector would flush its file from any thread."""

    def __init__(self, output):
        self.output = output

    def write(self, data):
        return self.output.write(bytes(data).translate(Inverting.TABLE))


class Inverting(StreamTransformExtension):
    """Stores every byte inverted."""

    TABLE = bytes(range(255, -1, -1))
    registry_name = staticmethod(lambda: "stream.inverting")
    from_descriptor = staticmethod(lambda version: Inverting())

    def get_descriptor(self):
        return "stream.inverting/1"

    def transform_to(self, output):
        return InvertingStream(output)

    def transform_from(self, input):
        return io.BytesIO(input.read().translate(self.TABLE))


def filled(values, shape, dtype):
    count = math.prod(shape)
    data = torch.frombuffer(bytearray(values.randbytes(count * dtype.itemsize + 16)), dtype=torch.uint8)
    # Small bytes make valid booleans, and no NaN, whose conversion may differ from one loop to another.
    data = data[: count * dtype.itemsize] & (1 if dtype == torch.bool else 0x3F)
    return data.view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)


def sharded(choose, whole):
    cuts = [sorted({0, size, choose.randrange(size)}) for size in whole.shape]
    shards = []
    for box in itertools.product(*(zip(it, it[1:]) for it in cuts)):
        part = whole[tuple(slice(*ends) for ends in box)].clone(memory_format=torch.contiguous_format)
        shards.append(Shard.from_tensor_and_offsets(part, [start for start, _ in box], 0))
    return init_from_local_shards(shards, *whole.shape)


def inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


class Tensors:
    """Makes one side's tensors. `choose` picks their forms, and `values` their values."""

    def __init__(self, choose, values, mesh, left_out):
        self.choose, self.values, self.mesh, self.left_out = choose, values, mesh, left_out
        self.plain = []

    def make(self, shape, dtype, form=None):
        def new(shape=shape):
            return filled(self.values, shape, dtype)

        def shared():
            """A tensor that is tied to an earlier one, or overlaps it."""
            count = math.prod(shape)
            earlier = [it for it in self.plain if it.dtype == dtype and it.numel() >= count]
            if not earlier:
                return self.make(shape, dtype, "plain")
            flat = self.choose.choice(earlier).view(-1)
            return flat[self.choose.choice([0, len(flat) - count]) :][:count].view(shape)

        forms = {"plain": new, "shared": shared, "offset": lambda: new((3, *shape))[1]}
        if dtype in COMMON or dtype == torch.complex64:
            forms |= {
                "stepped": lambda: new((*shape, 2))[..., 1],
                "turned": lambda: new(shape[::-1]).permute([*reversed(range(len(shape)))]),
                "parameter": lambda: torch.nn.Parameter(new(), dtype.is_floating_point),
                "inference": lambda: inference(new()),
                "marked": lambda: new().as_subclass(Marked),
                "doubling": lambda: new().as_subclass(Doubling),
                "dtensor": lambda: DTensor.from_local(new(), self.mesh, [Replicate()]),
            }
            if shape and math.prod(shape):
                forms["sharded"] = lambda: sharded(self.choose, new())
            if dtype == torch.complex64:
                forms["conjugate"] = lambda: new().conj()
            if dtype == torch.float32:
                forms["negative"] = lambda: new()._neg_view()
                forms["computed"] = lambda: new().requires_grad_() * 1
        rare = {
            "expanded": lambda: new(shape[1:]).expand(shape),
            "meta": lambda: new().to("meta"),
            "wrapper": lambda: TwoTensor(new(), new()),
            "sparse": lambda: new().to_sparse(),
            "quantized": lambda: torch.quantize_per_tensor(new().float(), 0.1, 3, torch.qint8),
        }
        for each in forms, rare:
            each.pop(self.left_out, None)
        if form is None:
            is_rare = dtype in COMMON and self.choose.random() < 0.06
            form = self.choose.choice([*rare] if is_rare else [*forms, *["plain", "shared"] * 3])
        tensor = new().to("cuda") if form == "gpu" else (forms | rare)[form]()
        if form == "plain":
            self.plain.append(tensor)
        return tensor


def other_value(kind, values):
    number = values.randrange(100)
    choices = [
        number,
        number / 7,
        f"text {number}",
        None,
        values.randbytes(number * 1000),
        [],
        [number, [None]],
        {number},
        Settings(number),
        torch.Size([number]),
        io.BytesIO(bytes(number)),
        (collections.Counter(a=number), torch.full((2,), number)),
        Point(torch.ones(2, requires_grad=True) * number, number),
        (collections.UserDict(a=number),),
    ]
    return choices[kind % len(choices)]


CONTAINERS = [
    dict,
    collections.OrderedDict,
    Attributes,
    collections.UserDict,
    lambda items: collections.defaultdict(list, items),
    lambda items: list(items.values()),
    lambda items: dict(enumerate(items.values())),
]


class Scratch(dcp.DefaultSavePlanner):
    """It returns every plain tensor in the same memory."""

    def resolve_data(self, item):
        data = super().resolve_data(item)
        if type(data) is not torch.Tensor or data.dtype not in COMMON or data.layout != torch.strided:
            return data
        scratch = vars(self).setdefault("scratch", torch.zeros(MAX_BYTES, dtype=torch.uint8))
        return scratch[: data.nbytes].view(data.dtype).view(data.shape).copy_(data.detach())


class Converting(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        value = super().transform_object(item, value)
        return value.double() if type(value) is torch.Tensor and value.is_cpu else value


class Shortening(dcp.DefaultSavePlanner):
    """It stores less than its metadata says."""

    def transform_object(self, item, value):
        value = super().transform_object(item, value)
        return value[1:] if type(value) is torch.Tensor and value.dim() else value


class OnlyObjects(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return io.BytesIO(b"x")


class OnlyTensors(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return torch.ones(1)


class Logging(dcp.DefaultLoadPlanner):
    """It has every tensor read into a temporary, and keeps what it is given, in order."""

    def __init__(self):
        super().__init__()
        self.log = []

    def resolve_tensor(self, item):
        self.log.append(("resolve", item.dest_index.fqn))
        return torch.zeros(item.lengths, dtype=super().resolve_tensor(item).dtype)

    def commit_tensor(self, item, tensor):
        self.log.append(("commit", item.dest_index.fqn, tensor))

    def load_bytes(self, item, value):
        self.log.append(("bytes", item.dest_index.fqn))
        super().load_bytes(item, value)


class Flattening(dcp.DefaultLoadPlanner):
    def transform_tensor(self, item, tensor):
        return super().transform_tensor(item, tensor).flatten()


def patched_planner():
    planner = dcp.DefaultLoadPlanner()
    planner.log = []
    planner.commit_tensor = lambda item, tensor: planner.log.append(item.dest_index.fqn)
    return planner


MAX_BYTES = max(map(math.prod, SHAPES)) * 8


class Case:
    def __init__(self, seed, mesh):
        self.seed, self.mesh, self.has_user_dict = seed, mesh, False
        choose = random.Random(seed)

        def sometimes(chance, usual, *others):
            return choose.choice(others) if choose.random() < chance else usual

        self.save_planner = sometimes(
            0.25,
            dcp.DefaultSavePlanner,
            *[Scratch, Converting] * 2,
            Shortening,
            choose.choice([OnlyObjects, OnlyTensors]),
        )
        self.load_planner = sometimes(
            0.35,
            dcp.DefaultLoadPlanner,
            *[Logging, lambda: dcp.DefaultLoadPlanner(allow_partial_load=True)] * 2,
            Flattening,
            patched_planner,
        )
        if choose.random() < 0.05:
            self.save_planner = lambda: dcp.DefaultSavePlanner(flatten_state_dict=False)
            self.load_planner = lambda: dcp.DefaultLoadPlanner(flatten_state_dict=False)
        settings = {
            "single_file_per_rank": sometimes(0.2, True, False),
            "sync_files": sometimes(0.5, True, False),
            "thread_count": sometimes(0.3, 1, 2, 2, 3, 5, 12, 0),
            "per_thread_copy_ahead": sometimes(0.3, 10_000_000, 0, 1),
            "cache_staged_state_dict": sometimes(0.1, False, True),
            "overwrite": sometimes(0.1, True, False),
            "_extensions": sometimes(0.12, None, [Inverting()], [Inverting()] * 2, []),
            "serialization_format": sometimes(0.05, *SerializationFormat),
        }
        if self.save_planner is Scratch:
            # Otherwise the stock writer itself asks for a tensor before it has stored the last one.
            settings |= {"thread_count": 1, "per_thread_copy_ahead": 0}
        count = sometimes(0.3, 0, *range(len(settings) + 1))
        self.positional = list(settings.values())[:count]
        self.keywords = dict(list(settings.items())[count:])
        if choose.random() < 0.4 and self.save_planner is not Scratch:
            self.positional, self.keywords = [], {}
        self.settings = settings if self.positional or self.keywords else {}
        self.registry = None
        if self.settings.get("_extensions") and choose.random() < 0.9:
            self.registry = ExtensionRegistry()
            self.registry.register(Inverting)
        self.mode = sometimes(0.35, "sync", "async", "async", "own stager")
        self.use_collectives = sometimes(0.15, True, False)
        self.no_dist = sometimes(0.7, False, True)
        self.path_type = choose.choice([str, lambda path: path, lambda path: f"{path}/"])
        self.path_by = sometimes(0.3, "argument", "checkpoint_id", "reset")
        self.converts = choose.random() < 0.5
        self.has_earlier = choose.random() < 0.15
        self.change = sometimes(0.08, None, "extra key", "fewer keys", "size", "object for tensor")
        self.damage = sometimes(0.25, None, *["flip"] * 5, "cut", "cut", "remove", "metadata")

    def state(self, side):
        """The state to "save", or the one to "load" into."""
        shared, values = random.Random(f"{self.seed} layout"), random.Random(f"{self.seed} {side} values")
        own = random.Random(f"{self.seed} {side}")
        if side == "save":
            # The stock reader loses the sign of a negative view when it converts the dtype.
            left_out = "negative" if self.converts else None
        else:
            # PyTorch gives a meta tensor uninitialised memory, which another planner may leave as it is.
            left_out = None if self.load_planner is dcp.DefaultLoadPlanner else "meta"
        tensors = Tensors(own, values, self.mesh, left_out)
        usual = shared.choice(SHAPES), shared.choice(COMMON)

        def leaf():
            if shared.random() < 0.2:
                return other_value(shared.randrange(1000), values)
            shape, dtype = shared.choice(SHAPES), shared.choice([*COMMON, torch.complex64])
            if (kind := shared.random()) < 0.4:
                shape, dtype = usual
            elif kind < 0.5:
                dtype = shared.choice(DTYPES if shared.random() < 0.2 else FULLY_SUPPORTED)
            elif kind < 0.56:
                # The CUDA double runs no kernels, so these tensors are only ever copied whole.
                return tensors.make(shape, torch.float32, own.choice(["gpu", "plain"]))
            if side == "load" and self.converts and own.random() < 0.25:
                dtype = own.choice(COMMON)
            return tensors.make(shape, dtype)

        def node(depth):
            if depth == 2 or shared.random() < 0.7:
                return leaf()
            container = shared.choice(CONTAINERS + [Stateful] * (depth == 0))
            if container is collections.UserDict:
                self.has_user_dict = True
                # PyTorch cannot load into one.
                container = dict if side == "load" else container
            return container({f"k{index}": node(depth + 1) for index in range(shared.randrange(4))})

        state = {name: node(0) for name in shared.sample("abcdefgh", shared.randrange(7))}
        if self.change == "extra key" and side == "load" or self.change == "fewer keys" and side == "save":
            state["only"] = torch.ones(2)
        if self.change in ("size", "object for tensor"):
            state["changed"] = (
                torch.ones(2) if side == "save" else torch.ones(3) if self.change == "size" else 1
            )
        return state

    def spoil(self, folder, metadata):
        """Damages a checkpoint."""
        choose = random.Random(f"{self.seed} damage")
        places = [place for index, place in metadata.storage_data.items() if index.offset is not None]
        if self.damage == "metadata" or not places:
            [path] = folder.glob("*.metadata")
            return path.unlink() if choose.random() < 0.5 else path.write_bytes(path.read_bytes()[:-9])
        place = choose.choice(places)
        if self.damage == "remove":
            return (folder / place.relative_path).unlink()
        # The ends of an item hold its structure.
        distance = choose.randrange(max(1, min(place.length, 750)))
        at = place.offset + choose.choice([distance, max(0, place.length - 1 - distance)])
        with open(folder / place.relative_path, "r+b") as file:
            if self.damage == "cut":
                return file.truncate(at)
            file.seek(at)
            byte = file.read(1)
            file.seek(at)
            file.write(bytes(it ^ 1 << choose.randrange(8) for it in byte))
