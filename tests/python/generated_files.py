"""Seeded tensors of every dtype that safetensors has, and files of them."""

import json
import struct

import safetensors.torch as theirs
import torch
from support import noise, raw

NAMES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)
STORED = {dtype: name for name, dtype in theirs._TYPES.items()}
STORED |= {
    getattr(torch, name): stored
    for name, stored in (("float8_e8m0fnu", "F8_E8M0"), ("float4_e2m1fn_x2", "F4"))
    if hasattr(torch, name)
}
# An older PyTorch or safetensors lacks some.
DTYPES = [dtype for name in NAMES.split() if (dtype := getattr(torch, name, None)) in STORED]


def tensor_of(seed, shape, dtype=torch.float32):
    count = torch.Size(shape).numel() * dtype.itemsize
    data = torch.frombuffer(bytearray(noise(seed, count + 8)), dtype=torch.uint8)[:count].clone()
    return (data % 2 if dtype is torch.bool else data).view(dtype).view(shape)


def random_tensors(choose):
    names = ["a", "B", "b.0", "é", "层\n", '"\\', "", "😀", "\x7f"]
    tensors = {}
    for name in choose.sample(names, choose.randrange(6)):
        shape, dtype = (
            choose.choices([0, 1, 2, 3, 5], [1, 3, 3, 3, 3], k=choose.randrange(4)),
            choose.choice(DTYPES),
        )
        shape += [150_000] * (choose.random() < 0.03) + [1] * 70 * (choose.random() < 0.01)
        tensors[name] = tensor_of(choose.random(), shape + [2] * (STORED[dtype] == "F4"), dtype)
    return tensors


def write_by_hand(path, tensors, edit=lambda text: text, metadata=None):
    """Unlike the library, this keeps the given order, and so leaves tensors misaligned."""
    header, data = {} if metadata is None else {"__metadata__": metadata}, b""
    for name, tensor in tensors.items():
        shape, end = list(tensor.shape), len(data) + tensor.nbytes
        shape[-1:] = [it * (2 if STORED[tensor.dtype] == "F4" else 1) for it in shape[-1:]]
        header[name] = {"dtype": STORED[tensor.dtype], "shape": shape, "data_offsets": [len(data), end]}
        data += raw(tensor.clone(memory_format=torch.contiguous_format).flatten())
    text = edit(json.dumps(header)).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
