"""The switch: how it is turned on, what it leaves to the stock code, and what the report says."""

import json
import os
import re
import shutil
import sys

import pytest
from support import BIN, MIB, PROGRAMS, Daemon, needs_deepspeed, python, run, traffic
from switched import reported, switched

EVERY_CALL = sys.executable, PROGRAMS / "every_call.py"
SAVES = "torch.save", "safetensors.save", "dcp.save", "dcp.async_save"
LOADS = "torch.load", "safetensors.load", "dcp.load"


def test_every_call_goes_through_the_daemon_and_the_report_agrees_with_it(ferry, folder):
    report = reported(*EVERY_CALL, folder, 8 * MIB, "cold", GPUFERRY_STRICT="1")
    assert {call: report.reasons(call) for call in SAVES + LOADS} == dict.fromkeys(SAVES + LOADS, {""})
    for calls, direction in (SAVES, "write"), (LOADS, "read"):
        assert sum(report.bytes[call, ""] for call in calls) == pytest.approx(32 * MIB, rel=0.001)
        assert traffic(ferry, direction) == pytest.approx(32 * MIB, rel=0.001)
    waited, elapsed = map(float, re.search(r"waited (\S+) s of its (\S+) s", report.stderr).groups())
    assert 0 < waited < elapsed


def test_a_warm_file_is_loaded_by_stock(ferry, folder):
    report = reported(*EVERY_CALL, folder, 8 * MIB, "warm")
    assert [report.reasons(call) for call in LOADS] == [{"the file is in the page cache"}] * 3
    assert traffic(ferry, "read") == 0


def test_small_files_go_to_stock_and_need_no_daemon(folder):
    report = reported(*EVERY_CALL, folder, MIB, "cold", GPUFERRY_SOCKET="/dev/null/none", GPUFERRY_STRICT="1")
    assert all("it is smaller than 4 MiB" in report.reasons(call) for call in SAVES + LOADS)
    assert report.share_of_daemon() == 0


@pytest.mark.parametrize("trouble", ["no daemon", "not served"])
def test_a_job_succeeds_on_stock_whatever_is_wrong_with_the_daemon(folder, trouble):
    (folder / "served").mkdir()
    with Daemon(folder / "served") as daemon:
        daemon.kill()
        daemon.config.write_text(f"accept_descriptors = false\n{daemon.config.read_text()}")
        daemon.start()
        socket, why = (
            (daemon.socket, "none of the daemon's") if trouble == "not served" else ("/no/s", "/no/s")
        )
        report = reported(*EVERY_CALL, folder, 8 * MIB, "cold", GPUFERRY_SOCKET=socket)
        strict = {"GPUFERRY_SOCKET": socket, "GPUFERRY": "1", "GPUFERRY_STRICT": "1"}
        assert why in run(*EVERY_CALL, folder, 8 * MIB, "cold", status=1, **strict).stderr
    assert all(any(why in it for it in report.reasons(call)) for call in SAVES + LOADS)
    assert report.share_of_daemon() == 0 and report.stderr.count("went to the stock code: ") == 1


def test_with_no_daemon_running_a_private_one_serves(folder):
    assert reported(*EVERY_CALL, folder, 8 * MIB, "cold").share_of_daemon() == 1


def test_install_reaches_names_that_were_imported_earlier_and_every_kind_of_child(ferry, folder):
    (folder / "job.py").write_text("""if True:
    import multiprocessing, os, sys
    import every_call

    if __name__ == "__main__":
        import gpuferry
        gpuferry.install()
        gpuferry.install()
        every_call.torch.set_num_threads(1)
        for method in "here", "fork", "spawn":
            os.mkdir(path := f"{sys.argv[1]}/{method}")
            if method == "here":
                every_call.main(path, 8 << 20, "cold")
                continue
            context = multiprocessing.get_context(method)
            (child := context.Process(target=every_call.main, args=(path, 8 << 20, "cold"))).start()
            child.join()
            assert child.exitcode == 0""")
    # CUDA cannot be used after a fork, and older releases of PyTorch start it for any checkpoint.
    run(sys.executable, folder / "job.py", folder, PYTHONPATH=str(PROGRAMS), CUDA_VISIBLE_DEVICES="")
    assert [traffic(ferry, it) for it in ("read", "write")] == pytest.approx([96 * MIB] * 2, rel=0.001)


@pytest.mark.parametrize(
    "first", ["gpuferry.safetensors", "gpuferry.checkpoint", "gpuferry.torch", "safetensors.torch"]
)
def test_the_order_of_imports_does_not_matter(ferry, folder, first):
    code = f"import {first}, sys, every_call; every_call.main(sys.argv[1], 8 << 20, 'cold')"
    assert python(code, folder, PYTHONPATH=str(PROGRAMS), GPUFERRY="1").stderr == ""
    assert [traffic(ferry, it) for it in ("read", "write")] == pytest.approx([32 * MIB] * 2, rel=0.001)


def new_modules(code):
    code += "; import sys; names = list(sys.modules); import json; print(json.dumps(names))"
    on, off = (set(json.loads(python(code, GPUFERRY=value).stdout)) for value in ("1", "0"))
    return on - off


def test_it_imports_no_library_that_the_job_does_not():
    assert new_modules("pass") == set()
    assert "_gpuferry_switch" not in python("import sys; print(list(sys.modules))").stdout
    libraries = {"torch", "numpy", "safetensors", "deepspeed", "lightning", "fsspec", "typing_extensions"}
    for code in "import safetensors", "import torch", "import importlib.util as it; it.find_spec('torch')":
        assert not {name.partition(".")[0] for name in new_modules(code)} & libraries


def test_an_unknown_release_or_unknown_internals_are_left_as_they_are(ferry, folder):
    code = """if True:
        import sys, every_call, safetensors, torch, gpuferry
        safetensors.__version__ = "7.0.0"
        inner = torch.serialization._save
        torch.serialization._save = lambda *arguments: inner(*arguments)
        del torch.distributed.checkpoint.async_save
        gpuferry.install()
        every_call.main(sys.argv[1], 8 << 20, "cold")
        gpuferry.torch.save(torch.ones(2), "own")
        assert gpuferry.torch.load("own").tolist() == [1, 1]"""
    report = reported("env", "-u", "GPUFERRY", sys.executable, "-c", code, folder, PYTHONPATH=str(PROGRAMS))
    assert report.reasons("safetensors") == {"safetensors 7.0.0 is unknown to this release of gpuferry"}
    assert len(report.reasons("torch")) == 2 and report.stderr.count("is left as it is") == 4
    assert traffic(ferry, "read") == 0 and traffic(ferry, "write") == (folder / "own").stat().st_size


def test_unusual_calls_go_to_stock_with_a_reason(ferry, folder):
    code = """if True:
        import atexit, io, os, pickle, torch, safetensors.numpy
        from habits import cold
        large = torch.ones(2 << 20)
        torch.save(large, io.BytesIO())
        torch.save(large, "/dev/null")
        torch.save(large, "old", _use_new_zipfile_serialization=False)
        assert torch.load(cold("old"), weights_only=False).equal(pickle.loads(pickle.dumps(large)))
        os.makedirs("s3:/bucket")
        torch.save(large, "s3://bucket/f")
        assert torch.load(cold("s3:/bucket/f"), mmap=True).equal(large)
        safetensors.numpy.save_file({"a": large.numpy()}, "n")
        safetensors.numpy.load_file(cold("n"))
        names = [cold("s3:/bucket/f")]
        [loaded] = torch.utils.data.DataLoader(names, None, num_workers=1, collate_fn=torch.load)
        assert loaded.equal(large)
        try:
            torch.save(large, "missing/f")
        except RuntimeError as error:
            print(error)
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        atexit.register(lambda: (torch.save(large, "last"), print(torch.load(cold("last")).equal(large))))"""
    report = switched(code, cwd=folder, PYTHONPATH=str(PROGRAMS))
    assert report.stdout.endswith("Parent directory missing does not exist.\nTrue\n")
    expected = {
        "torch.save": ["a stream", "a device", "before PyTorch 1.6", "a URL", "No such file"],
        "torch.load": ["before PyTorch 1.6", "asked for a mapping", "DataLoader"],
        "safetensors.load": ["not PyTorch"],
    }
    for call, reasons in expected.items():
        assert all(any(part in it for it in report.reasons(call)) for part in reasons), report.stderr
    assert [traffic(ferry, it) for it in ("read", "write")] == pytest.approx([8 * MIB] * 2, rel=0.001)
    assert "went to the stock code: " not in report.stderr


def test_the_habits_of_real_jobs_have_the_results_of_stock(ferry, folder):
    stock, ours = (run(sys.executable, PROGRAMS / "habits.py", folder / it, GPUFERRY=it) for it in "01")
    assert (ours.stdout, ours.stderr) == (stock.stdout, stock.stderr) and ours.stdout.count("\n") == 7
    assert min(traffic(ferry, "read"), traffic(ferry, "write")) >= 16 * MIB


def test_a_save_that_cannot_fit_leaves_the_earlier_file_and_one_that_can_succeeds(daemon, folder):
    code = """if True:
        import errno, shutil, torch, types
        from gpuferry.torch import _saving
        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")
        torch.save(torch.ones(2 << 20), "f")
        _saving.new_file, shutil.disk_usage = full, lambda _: types.SimpleNamespace(free=1 << 20)
        try:
            torch.save(torch.zeros(3 << 20), "f")
        except RuntimeError as error:
            print(error, torch.load("f").sum().item())
        torch.save(torch.zeros(2 << 20), "f")
        print(torch.load("f").sum().item())"""
    lines = switched(code, cwd=folder).stdout.splitlines()
    assert lines[0].endswith("the earlier file is unchanged 2097152.0") and lines[1] == "0.0"


@needs_deepspeed
def test_deepspeeds_aio_is_covered(ferry, folder):
    report = reported(sys.executable, PROGRAMS / "zero.py", folder, "nvme", PATH=str(BIN))
    moved = traffic(ferry, "read") + traffic(ferry, "write")
    assert report.bytes["DeepSpeed aio", ""] == pytest.approx(moved, rel=0.02) and moved > 200 * MIB


@needs_deepspeed
def test_deepspeed_keeps_its_own_op_if_the_daemon_is_out_of_reach():
    code = """if True:
        from deepspeed.ops.op_builder import AsyncIOBuilder
        AsyncIOBuilder.jit_load = lambda *_: "DeepSpeed's own"
        print(AsyncIOBuilder().load())"""
    report = switched(code, GPUFERRY_SOCKET="/no/s")
    assert report.stdout.endswith("DeepSpeed's own\n") and "/no/s" in report.reasons("DeepSpeed aio").pop()


def test_the_command_does_not_pass_on_the_signals_that_python_ignores():
    for flags in [], ["--report"]:
        # Python 3.13 starts an absolute path by posix_spawn, which ignores glibc's own two signals.
        status = shutil.which("grep"), "-E", "Sig(Ign|Blk)", "/proc/self/status"
        assert run(BIN / "gpuferry", "run", *flags, *status, PATH=os.defpath).stdout == run(*status).stdout
