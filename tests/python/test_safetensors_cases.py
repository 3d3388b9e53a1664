"""Particular inputs on which gpuferry.safetensors must behave as the safetensors library does."""

import multiprocessing
import os
import pickle
import stat
import sys
import types
from pathlib import Path

import gpuferry.safetensors as ours
import pytest
import safetensors.torch as theirs
import torch
from generated_files import write_by_hand
from safetensors import SafetensorError
from support import MIB, PROGRAMS, eventually, python, raw, run
from torch import nn

pytestmark = pytest.mark.usefixtures("daemon")


def linear(value, device="cpu"):
    model = nn.Linear(1, 1, bias=False)
    model.weight = nn.Parameter(torch.full((1, 1), float(value)).to(device))
    return model


def tied_model(device="cpu"):
    model = nn.ModuleDict({"embedding": linear(0, device), "head": linear(0)})
    model.head.weight = model.embedding.weight
    return model


def test_a_model_that_overrides_load_state_dict_is_loaded_by_it(folder):
    class Doubling(nn.Linear):
        def load_state_dict(self, state, **options):
            return super().load_state_dict({name: 2 * it for name, it in state.items()}, **options)

    theirs.save_model(linear(1), folder / "f")
    ours.load_model(model := Doubling(1, 1, bias=False), folder / "f")
    assert model.weight.item() == 2


def test_common_modules_are_read_into_in_place(folder, monkeypatch):
    def network():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.InstanceNorm2d(2), tied_model())

    theirs.save_model(source := network(), folder / "f")
    monkeypatch.setattr(ours.Reader, "_into_new_memory", None)
    assert ours.load_model(model := network(), folder / "f") == (set(), [])
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_tied_tensors_that_differ_in_the_file_are_reported(folder, device):
    theirs.save_file(
        {"embedding.weight": torch.ones(1, 1), "head.weight": 2 * torch.ones(1, 1)}, folder / "f"
    )
    for model in tied_model(device), tied_model(device).state_dict():
        with pytest.raises(RuntimeError, match="ties 'head.weight' to 'embedding.weight'"):
            ours.load_model(model, folder / "f")
        assert ours.load_model(model, folder / "f", strict=False) == ([], ["head.weight"])
    assert raw(model["embedding.weight"]) == raw(torch.tensor(2.0))


def test_a_tied_model_loads_what_save_file_and_save_model_wrote(folder, device):
    source = tied_model(device)
    source.head.weight.data.copy_(torch.full((1, 1), float("nan")))
    ours.save_file(source.state_dict(), folder / "twice")
    ours.save_model(source, "data:once", {"format": "pt"})
    with theirs.safe_open(folder / "once", "pt") as file:
        assert file.keys() == ["embedding.weight"]
        assert file.metadata() == {"format": "pt", "head.weight": "embedding.weight"}
    for name in "twice", "once":
        assert ours.load_model(model := tied_model(device), folder / name) == ([], [])
        assert raw(model.head.weight) == raw(source.head.weight)


def test_parts_of_one_buffer_load_unless_the_file_contradicts_their_overlap(folder):
    flat, values = torch.zeros(6), torch.arange(6.0)
    model = nn.ParameterDict({"a": flat[:4], "b": flat[2:]})
    ours.save_file({"a": values[:4], "b": values[:4]}, folder / "f")
    with pytest.raises(RuntimeError, match="overlap in the model"):
        ours.load_model(model, folder / "f")
    assert not flat.any()
    ours.save_file({"a": values[:4], "b": values[2:]}, folder / "f")
    assert ours.load_model(model, folder / "f") == ([], []) and torch.equal(flat, values)
    with pytest.raises(RuntimeError, match="'a' share memory"):
        ours.load_model({"a": torch.zeros(1).expand(4)}, folder / "f", strict=False)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_model_on_the_meta_device_is_an_error(folder, has_hook):
    theirs.save_model(linear(1), folder / "f")
    model = linear(0, "meta")
    if has_hook:
        model.register_load_state_dict_post_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="'weight' is on the meta device.*to_empty"):
        ours.load_model(model, folder / "f", strict=False)
    ours.load_model(model.to_empty(device="cpu"), folder / "f")
    assert model.weight.item() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("as_dict", [False, True])
def test_backward_fails_after_a_load_changed_its_weight(folder, dtype, as_dict):
    theirs.save_model(linear(5).to(dtype), folder / "f")
    loss = (model := linear(3))(torch.ones(1, requires_grad=True))
    ours.load_model(model.state_dict() if as_dict else model, folder / "f")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_new_tensor_has_never_been_modified(folder, device):
    theirs.save_model(linear(1), folder / "f")
    assert ours.load_file(folder / "f", device)["weight"]._version == 0


def test_a_storage_that_is_freed_under_a_save_or_a_load_harms_no_other_tensor(folder, monkeypatch):
    client, others = ours.default_client(), []

    def free_and_submit(file, ranges, *rest, submit=client._submit, **more):
        if sum(it[1][1] for it in ranges) >= MIB:
            state["w"].untyped_storage().resize_(0)
            others.append(torch.full((MIB,), 9))
        return submit(file, ranges, *rest, **more)

    monkeypatch.setattr(client, "_submit", free_and_submit)
    ours.save_file(state := {"w": torch.full((MIB,), 7)}, folder / "f")
    assert theirs.load_file(folder / "f")["w"].eq(7).all()
    with pytest.raises(OSError, match="resized"):
        ours.load_model(state := {"w": torch.full((MIB,), 0)}, folder / "f")
    assert len(others) == 2 and all(it.eq(9).all() for it in others)


def test_the_missing_names_work_as_a_list_and_as_a_set(folder):
    ours.save_file({}, folder / "f")
    missing, _ = ours.load_model(nn.Linear(1, 1), folder / "f", strict=False)
    assert missing == ["weight", "bias"] == missing + [] and missing == {"bias", "weight"} != missing - {
        "bias"
    }
    assert {"bias"} < missing <= {"bias", "weight"} and missing.issuperset(["bias"])
    assert pickle.loads(pickle.dumps(missing)) == missing
    missing -= {"weight"}
    missing.add("other")
    assert missing == ["bias", "other"]
    missing.remove("other")
    for kind in KeyError, ValueError:
        with pytest.raises(kind):
            missing.remove("other")


def test_a_relative_name_with_a_colon_is_a_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    ours.save_file({"w": torch.ones(1)}, name := "ckpt-12:30:00.safetensors")
    assert theirs.load_file(name) == ours.load_file(name) == {"w": 1}
    with pytest.raises(FileNotFoundError) as failure:
        ours.load_file("ckpt-12:31.safetensors")
    assert "unknown folder" not in str(failure.value)


@pytest.mark.parametrize("prefix", ["data:", "{}/"])
def test_saving_to_a_link_into_a_model_cache_leaves_the_shared_blob(folder, device, prefix):
    theirs.save_file({"w": torch.ones(4)}, folder / "blob")
    (folder / "blob").chmod(0o444)
    for snapshot in "first", "second":
        (folder / snapshot).mkdir()
        (folder / snapshot / "model").symlink_to("../blob")
    ours.save_file({"w": torch.zeros(4).to(device)}, prefix.format(folder) + "first/model")
    assert not (folder / "first/model").is_symlink()
    assert [theirs.load_file(folder / it / "model")["w"].sum() for it in ("first", "second")] == [0, 4]


def test_errors_have_the_librarys_class_and_survive_pickling(folder):
    theirs.save_file({"w": torch.ones(4)}, folder / "f")
    with ours.safe_open(folder / "f", "np") as file:
        lazy = file.get_slice("w")
    for call, kinds, words in (
        (file.keys, [SafetensorError], "is closed"),
        (lambda: ours.load_file(folder / "f", backend="fast"), [SafetensorError], "mmap, pread"),
        (lambda: lazy[4], [SafetensorError, IndexError], "4 is out of range"),
        (lambda: lazy[2:5], [SafetensorError, IndexError], "out of range for dimension 0 of tensor 'w'"),
        (lambda: ours.load_file(folder / "f/x"), [FileNotFoundError, NotADirectoryError], "f/x"),
        (lambda: ours.save_file({}, folder / "no/f"), [SafetensorError, FileNotFoundError], "Errno 2.*no/f"),
        (lambda: ours.save_file({"w": torch.ones(1).cdouble()}, "f"), [KeyError, ValueError], "^'w' is"),
    ):
        with pytest.raises(kinds[0], match=words) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert all(isinstance(copy, kind) for kind in kinds) and str(copy) == str(caught.value)


@pytest.mark.parametrize("framework", ["tf", "flax", "mlx"])
def test_other_frameworks_are_given_what_the_library_gives_them(folder, monkeypatch, framework):
    """The frameworks are not installed. Each stand-in returns its name and the array that it was given."""
    for package, module, function in (
        ("tensorflow", "tensorflow", "convert_to_tensor"),
        ("jax", "jax.numpy", "array"),
        ("mlx", "mlx.core", "array"),
    ):
        for name in package, module:
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        setattr(sys.modules[package], module.partition(".")[2], sys.modules[module])
        setattr(sys.modules[module], function, lambda it, module=module: (module, it.dtype, it.tolist()))
    theirs.save_file({"w": torch.arange(6).view(2, 3)}, folder / "f")
    file, reference = (library.safe_open(folder / "f", framework) for library in (ours, theirs))
    assert file.get_tensors() == {"w": reference.get_tensor("w")}
    assert file.get_slice("w")[:, 1:] == reference.get_slice("w")[:, 1:]


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_permissions(folder):
    before = os.umask(0o027)
    try:
        ours.save_model(linear(1), path := folder / "f")
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        ours.save_model(linear(1), path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(before)


def test_any_number_of_files_loads_under_a_low_descriptor_limit(folder, monkeypatch):
    monkeypatch.delenv("GPUFERRY_SOCKET")
    assert "all loaded" in run(sys.executable, PROGRAMS / "many_files.py", folder).stdout


def test_a_file_closes_with_its_block_or_else_with_its_last_slice(folder, daemon):
    def holders():
        links = [it for pid in (os.getpid(), daemon.process.pid) for it in Path(f"/proc/{pid}/fd").iterdir()]
        return {it.parts[2] for it in links if os.path.realpath(it) == os.path.realpath(folder / "f")}

    theirs.save_file({"w": torch.ones(1)}, folder / "f")
    with ours.safe_open(folder / "f") as file:
        lazy = file.get_slice("w")
    assert len(holders()) == 2 and lazy[0] == 1
    del lazy
    eventually("the file is closed", lambda: not holders())


def test_a_shard_that_is_replaced_during_a_load_never_gives_its_new_values(folder, monkeypatch):
    monkeypatch.setattr(ours._files, "MAX_OPEN_FILES", 1)
    for name in "abc":
        theirs.save_file({name: torch.zeros(2)}, folder / f"{name}.safetensors")

    def replace(name):
        theirs.save_file({name: torch.ones(2)}, folder / f"{name}.safetensors")

    # `split` is called after the headers have been read, and before the tensors are.
    with pytest.raises(OSError, match="replaced or deleted while it was being loaded"):
        ours.load_file(folder, split=replace, world_size=1)


def test_a_shard_may_get_a_new_mode_or_link_during_a_load(folder, monkeypatch):
    monkeypatch.setattr(ours._files, "MAX_OPEN_FILES", 1)
    for name in "abc":
        theirs.save_file({name: torch.ones(1)}, folder / f"{name}.safetensors")

    def touch(name):
        (folder / f"{name}.safetensors").chmod(0o444)
        os.link(folder / f"{name}.safetensors", folder / name)

    assert ours.load_file(folder, split=touch, world_size=1) == dict.fromkeys("abc", 1)


def test_an_open_file_that_was_replaced_outlives_a_restart_of_the_daemon(folder, daemon, device):
    theirs.save_file({"w": torch.ones(2)}, folder / "f")
    one, other = ours.safe_open(folder / "f", "pt", device), ours.safe_open(folder / "f", "pt", device)
    theirs.save_file({"w": torch.zeros(2)}, folder / "new")
    os.replace(folder / "new", folder / "f")
    daemon.kill()
    daemon.start()
    assert raw(one.get_tensor("w")) == raw(other.get_tensors()["w"]) == raw(torch.ones(2))


@pytest.mark.parametrize("is_cut_first", [False, True])
def test_a_lost_page_of_a_replaced_file_is_an_error_and_no_crash(folder, monkeypatch, is_cut_first):
    monkeypatch.setattr(ours._files, "MAX_OPEN_FILES", 1)
    for name in "fg":
        theirs.save_file({"w": torch.ones(2048)}, folder / name)
    first = ours.safe_open(folder / "f")
    if is_cut_first:
        os.truncate(folder / "f", 100)
    ours.safe_open(folder / "g")
    os.rename(folder / "f", folder / "moved")
    os.truncate(folder / "moved", 100)
    with pytest.raises(SafetensorError, match="'w' is lost"):
        first.get_tensor("w")


@pytest.mark.parametrize("count", [4, MIB])
def test_a_forked_child_cannot_change_its_parents_tensors(folder, count):
    theirs.save_file({"w": torch.ones(2, count, dtype=torch.uint8)}, path := folder / "f")
    with ours.safe_open(path) as file:
        tensors = [file.get_tensor("w"), file.get_tensors()["w"], file.get_slice("w")[1:]]
    tensors += ours.load_file(path)["w"], next(ours.iter_tensors(path))[1]
    arrays = [*(it.numpy() for it in tensors), ours.safe_open(path, "np").get_tensor("w")]
    child = multiprocessing.get_context("fork").Process(target=lambda: [it.fill(0) for it in arrays])
    child.start()
    child.join()
    assert child.exitcode == 0 and all(it.all() for it in arrays)


def test_strict_mode_allows_every_function_and_nothing_is_logged(folder):
    """The file's data is misaligned, and the model's memory is not the daemon's."""
    write_by_hand(folder / "odd", {"byte": torch.ones(1, dtype=torch.uint8), "weight": torch.ones(512, 1024)})
    code = """if True:
        import gpuferry, torch
        from gpuferry.safetensors import *
        for name in "byte", "weight":
            gpuferry.default_client().write(name, safe_open("odd").get_tensor(name)).result()
        for device in "cpu", "cuda":
            model = torch.nn.Linear(1024, 512, bias=False).to(device)
            load_model(model, "odd", strict=False, cached=False)
            save_model(model, "model")
            save_file(load_file("odd", device, cached=False) | {"host": torch.ones(1 << 20)}, "file")
            found = [load_file("model")["weight"], dict(iter_tensors("file", device, cached=False))["weight"]]
            found.append(safe_open("odd", "pt", device, cached=False).get_slice("weight")[1:])
            print(all(it.cpu().eq(1).all() for it in found))
    """
    done = python(code, cwd=folder, GPUFERRY_STRICT="1")
    assert (done.stdout, done.stderr) == ("True\nTrue\n", "")
