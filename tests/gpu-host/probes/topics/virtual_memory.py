"""What the driver says about memory, and whether that tells one allocation from the next."""

from ctypes import addressof, byref, c_int, c_uint64, c_void_p
from typing import Any

from .. import driver, vmm
from ..driver import BUFFER_ID, attempt, attribute, call, outcome
from ..probe import MIB, Answer, microseconds, probe, seconds_of

_ATTRIBUTES = {
    "context": 1,
    "memory_type": 2,
    "buffer_id": BUFFER_ID,
    "device_ordinal": 9,
    "is_legacy_ipc_capable": 10,
    "range_start": 11,
    "range_size": 12,
    "is_mapped": 13,
    "allowed_handle_types": 14,
    "mapping_size": 18,
    "mapping_start": 19,
    "memory_block_id": 20,
}


def _at_once(address: int, names: list[str]) -> dict[str, Any]:
    values = [c_uint64() for _ in names]
    which = (c_int * len(names))(*(_ATTRIBUTES[name] for name in names))
    call(
        "cuPointerGetAttributes", len(names), which, (c_void_p * len(names))(*map(addressof, values)), address
    )
    return {name: value.value for name, value in zip(names, values, strict=True)}


def describe(address: int, origin: int) -> dict[str, Any]:
    """Each attribute, asked for by itself. Addresses are given as offsets from `origin`."""
    found = {name: attribute(which, address) for name, which in _ATTRIBUTES.items()}
    for name in "range_start", "mapping_start":
        if isinstance(found[name], int) and found[name]:
            found[name] -= origin
    start, size = c_uint64(), c_uint64()
    result = attempt("cuMemGetAddressRange_v2", byref(start), byref(size), address)
    return found | {"address_range": [start.value - origin, size.value] if result == driver.OK else result}


@probe("What are the pointer attributes of chunks that are mapped into one reserved range?")
def attributes_of_virtual_memory() -> Answer:
    driver.start()
    origin = vmm.reserve(4)
    for index in range(2):
        vmm.map_at(origin + index * vmm.CHUNK, vmm.create())
    plain, usual = driver.allocate(4 * MIB), list(_ATTRIBUTES)[:9]
    places = {
        "first_chunk": (origin + 512, origin),
        "second_chunk": (origin + vmm.CHUNK + 512, origin),
        "reserved_only": (origin + 3 * vmm.CHUNK, origin),
        "plain_allocation": (plain + 512, plain),
    }
    for name, (address, start) in places.items():
        yield {name: describe(address, start)}
    for name, (address, _) in places.items():
        yield {f"{name}_in_one_call": outcome(lambda: _at_once(address, usual))}  # noqa: B023


@probe("After a chunk is unmapped and another is mapped there, are its handle and its IDs new?")
def identity_after_remapping() -> Answer:
    driver.start()
    address, seen = vmm.reserve(1), []
    for _ in range(8):
        vmm.map_at(address, handle := vmm.create())
        retained = vmm.retained(address)
        block = attribute(_ATTRIBUTES["memory_block_id"], address)
        seen.append((retained, attribute(BUFFER_ID, address), block, retained == handle))
        call("cuMemUnmap", address, vmm.CHUNK)
        call("cuMemRelease", handle)
    handles, buffers, blocks, is_same = zip(*seen, strict=True)
    yield {
        "mappings": len(seen),
        "distinct_retained_handles": len(set(handles)),
        "retained_handle_is_the_created_one": all(is_same),
        "buffer_ids": buffers,
        "memory_block_ids": blocks,
    }

    vmm.map_at(address, handle := vmm.create())
    kept, before = driver.get("cuMemRetainAllocationHandle", address), attribute(BUFFER_ID, address)
    call("cuMemUnmap", address, vmm.CHUNK)
    vmm.map_at(address, handle)
    yield {
        "same_chunk_again_keeps_its_handle": vmm.retained(address) == kept,
        "same_chunk_again_keeps_its_buffer_id": attribute(BUFFER_ID, address) == before,
    }
    call("cuMemUnmap", address, vmm.CHUNK)
    call("cuMemRelease", handle)
    vmm.map_at(address, vmm.create())
    yield {"handle_is_new_while_the_old_is_retained": vmm.retained(address) != kept}


@probe("When an allocation is freed and made again, is its address the same, and its buffer ID new?")
def identity_after_freeing() -> Answer:
    driver.start()
    seen = []
    for _ in range(8):
        address = driver.allocate(20 * MIB)
        seen.append((address, attribute(BUFFER_ID, address), driver.export(address)))
        call("cuMemFree_v2", address)
    addresses, buffers, handles = (len(set(values)) for values in zip(*seen, strict=True))
    yield {
        "allocations": len(seen),
        "distinct_addresses": addresses,
        "distinct_buffer_ids": buffers,
        "distinct_legacy_handles": handles,
    }
    address = driver.allocate(20 * MIB)
    yield {"asking_for_the_id_us": microseconds(seconds_of(lambda: attribute(BUFFER_ID, address), 99))}
