"""A whole model, from its file into GPU tensors and on into a checkpoint, through a daemon that runs as
the package runs it: as a user of its own, who can act as each client."""

import contextlib
import errno
import io
import os
import zipfile
from pathlib import Path

import gpuferry
import gpuferry.safetensors
import pytest
import torch
import torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Writer
from service import CAN_SWITCH_USER, ServiceDaemon
from support import (
    NEEDS_GDS,
    NEEDS_ROOT,
    WAYS,
    Daemon,
    has_gds,
    on_double,
    routes,
    stored_items,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

SERVICE = ServiceDaemon if CAN_SWITCH_USER else Daemon
# Daemons to try in turn. A real driver cannot be told what to allow: if it refuses imports between users, the
# daemon runs as the job's user, and if it allows them, the daemon is given no GPU.
ALLOWED = [(SERVICE, {"CUDA_DOUBLE_IMPORTS": "any"})] + ([] if on_double() else [(Daemon, {})])
REFUSED = [
    (SERVICE, {}),
    (SERVICE, {"CUDA_DOUBLE_IMPORTS": "none"} if on_double() else {"CUDA_VISIBLE_DEVICES": ""}),
]


def can_import(daemon):
    tensor = torch.empty(1 << 22, device="cuda")
    with gpuferry.connect(daemon.socket) as ferry, ferry.register(tensor) as registration:
        return registration.reachable


@pytest.fixture
def serve(folder, monkeypatch):
    """Starts a daemon that can or cannot import the job's memory, and returns the default client."""
    with contextlib.ExitStack() as stack:

        def start(imports):
            for kind, environment in ALLOWED if imports else REFUSED:
                daemon = stack.enter_context(kind(folder, **environment))
                if can_import(daemon) == imports:
                    monkeypatch.setenv("GPUFERRY_SOCKET", daemon.socket)
                    return stack.enter_context(gpuferry.default_client())
            pytest.fail(f"every daemon {'failed' if imports else 'was able'} to import the job's memory")

        yield start


def is_same(tensor, expected):
    as_bytes = [it.cpu().reshape(-1).view(torch.uint8) for it in (tensor, expected)]
    return (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape) and torch.equal(*as_bytes)


def load_and_save(ferry, model, folder, taken, **options):
    """Checks every byte, and that all of them went by the route `taken`."""
    path, expected = model
    nbytes = sum(tensor.nbytes for tensor in expected.values())
    with routes(ferry) as read:
        loaded = gpuferry.safetensors.load_file(path, "cuda", **options)
    assert loaded.keys() == expected.keys()
    assert all(loaded[name].is_cuda and is_same(loaded[name], expected[name]) for name in expected)
    with routes(ferry) as written:
        dcp.save(loaded, storage_writer=Writer(folder / "checkpoint", **options))
    items = dict(stored_items(folder / "checkpoint"))
    assert items.keys() == expected.keys()
    for name, item in items.items():
        assert zipfile.ZipFile(io.BytesIO(item)).testzip() is None, name
        assert is_same(torch.load(io.BytesIO(item)), expected[name]), name
    for moved in read, written:
        assert moved[taken] >= nbytes and moved.keys() == {taken, "host"}


@pytest.mark.skipif(not CAN_SWITCH_USER, reason=NEEDS_ROOT)
def test_the_daemon_is_an_ordinary_user_and_the_job_another(serve, folder):
    ferry = serve(imports=False)
    status = Path(f"/proc/{ferry.daemon_pid}/status").read_text()
    assert f"Uid:\t{ServiceDaemon.USER}\t{ServiceDaemon.USER}" in status
    ferry.write(folder / "f", b"mine", mode="atomic").result()
    assert (folder / "f").stat().st_uid == os.getuid() != ServiceDaemon.USER


@pytest.mark.parametrize("way", WAYS)
def test_a_model_is_loaded_and_saved_each_way(serve, model, folder, way):
    ferry = serve(imports=True)
    if way == "gds" and not has_gds(ferry, folder):
        pytest.skip(NEEDS_GDS)
    load_and_save(ferry, model, folder, way, **WAYS[way])


@pytest.mark.parametrize("copy", ["auto", "client"])
def test_with_imports_refused_the_client_copies(serve, model, folder, copy):
    load_and_save(serve(imports=False), model, folder, "host", copy=copy)


@pytest.mark.parametrize("route", ["gds", "staged"])
def test_with_imports_refused_a_named_route_fails_and_says_why(serve, model, folder, route):
    serve(imports=False)
    with pytest.raises(OSError, match="cannot reach the GPU memory") as failure:
        gpuferry.safetensors.load_file(model[0], "cuda", route=route)
    assert failure.value.errno == errno.EOPNOTSUPP
    with pytest.raises(dcp.CheckpointException, match="cannot reach the GPU memory"):
        dcp.save({"t": torch.ones(1 << 20).to("cuda")}, storage_writer=Writer(folder / "new", route=route))
    assert not (folder / "new/.metadata").exists()
