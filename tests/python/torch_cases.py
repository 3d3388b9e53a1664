"""Objects for `torch.save`, and a description of what `torch.load` returns that two loads can be compared
by."""

import collections
import io
import random
import warnings

import torch
from support import MIB, noise

DTYPES = sorted({it for it in vars(torch).values() if isinstance(it, torch.dtype)}, key=str)
QUANTIZED = [it for it in DTYPES if str(it).startswith(("torch.qint", "torch.quint"))]


class Tagged(torch.Tensor):
    pass


class Doubles:
    """It computes on its tensor while it is unpickled, so the bytes must be there by then."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.tensor = state["tensor"] * 2


def random_tensor(seed, nbytes, dtype=torch.uint8):
    count = nbytes // dtype.itemsize
    data = torch.frombuffer(bytearray(noise(seed, nbytes + 1)), dtype=torch.uint8)
    return data[: count * dtype.itemsize].clone().view(dtype)


def every_dtype():
    return {str(it): random_tensor(1, 70_000, it) for it in DTYPES if it not in QUANTIZED and can_save(it)}


def can_save(dtype):
    try:
        torch.save(random_tensor(1, 16, dtype), io.BytesIO())
    except Exception:
        return False
    return True


def views():
    base = random_tensor(2, 4 * 360_000, torch.int32).view(600, 600)
    complex_ = torch.complex(torch.arange(9.0), torch.arange(9.0))
    return [base, base, base.t(), base[7:, ::3], base[5].expand(4, -1), base[0, 0], complex_.conj(), base[:0]]


def sparse():
    dense = torch.arange(40_000.0).view(200, 200).relu() * (torch.arange(200) % 3 == 0)
    layouts = dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr(2), dense.to_sparse_bsc(2)
    return [dense.to_sparse(), *layouts, torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,))]


def quantised():
    values = torch.arange(60_000.0).view(3, -1).sin()
    scales, zeros = torch.tensor([0.1, 0.01, 0.02]), torch.tensor([0, 1, 2])
    whole = [torch.quantize_per_tensor(values, 0.1, 1, dtype) for dtype in QUANTIZED]
    return [*whole, torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8)]


def training_state():
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 300)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "raw": list(model.parameters())}


def oddities():
    storage = random_tensor(3, 100_001).untyped_storage()
    return [
        storage,
        torch.empty(0),
        torch.empty(3, device="meta"),
        torch.tensor(1.5),
        "é",
        b"\0",
        None,
        1 << 80,
    ]


def custom_classes():
    return [Doubles(torch.arange(50_000)), torch.arange(9.0).as_subclass(Tagged), torch.nn.Identity()]


CASES = {
    it.__name__: it
    for it in (every_dtype, views, sparse, quantised, training_state, oddities, custom_classes)
}


def with_bulk(case):
    """Adds enough bytes for the daemon to be worth using."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {"first": random_tensor(4, 5 * MIB + 3), "case": CASES[case](), "last": random_tensor(5, MIB)}


def generated(seed):
    """Tensors whose sizes lie around those at which the bytes take another way."""
    generator = random.Random(seed)
    edges = [0, 1, 4096, 256 << 10, MIB, 4 * MIB] + [16 * MIB, 64 * MIB] * (seed % 5 == 0)
    sizes = [
        max(0, generator.choice(edges) + generator.randint(-70, 70)) for _ in range(generator.randint(1, 14))
    ]
    tensors = [random_tensor(seed + index, size) for index, size in enumerate([*sizes, 4 * MIB + seed])]
    return tensors + [generator.choice(tensors)[generator.randrange(3) :] for _ in range(3)]


def described(value, storages=None):
    """Classes, layouts and bytes, and which tensors share a storage."""
    storages = {} if storages is None else storages

    def inner(value):
        return described(value, storages)

    if torch.is_storage(value):
        value = value.untyped()
        data = torch.empty(0, dtype=torch.uint8).set_(value.cpu()) if value.device.type != "meta" else None
        number = storages.setdefault(value._cdata, (len(storages), value))[0]
        return (
            number,
            str(value.device),
            value.nbytes(),
            None if data is None else hash(data.numpy().tobytes()),
        )
    if isinstance(value, torch.Tensor):
        common = type(value), value.dtype, value.shape, value.layout, value.requires_grad
        if value.layout == torch.sparse_coo:
            return common, value.is_coalesced(), inner(value._indices()), inner(value._values())
        if value.layout != torch.strided:
            return common, inner(value.values()), inner(value.to_dense())
        scales = value.is_quantized and (value.qscheme(), value.dequantize().tolist())
        layout = value.stride(), value.storage_offset(), value.is_conj(), value.is_neg()
        return common, layout, scales, inner(value.untyped_storage())
    if isinstance(value, collections.abc.Mapping):
        return type(value), [(key, inner(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [inner(item) for item in value]
    return (type(value), inner(vars(value))) if isinstance(value, (Doubles, torch.nn.Module)) else value


def outcome(load):
    """What a load returns, or the class and the message of its error."""
    try:
        return described(load())
    except Exception as error:
        return type(error), str(error)
