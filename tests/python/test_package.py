"""The wheel as users get it, and the daemon without it."""

import json
import sys
from pathlib import Path

from support import BIN, ROOT, noise, run


def test_the_wheel_alone_copies_with_no_compiler_cuda_or_other_package(folder):
    [wheel] = Path(sys.prefix, "wheel").glob("gpuferry-*-abi3-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    bare = {"PATH": str(folder / "env/bin"), "LD_LIBRARY_PATH": "", "LD_PRELOAD": "", "cwd": folder}
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "env/bin/python",
        "install",
        "--no-index",
        wheel,
        **bare,
    )
    (folder / "a").write_bytes(noise(1, 1_000_001))
    (folder / "gpuferry").mkdir()
    (folder / "gpuferry/__init__.py").write_text("raise SystemExit('the working directory was searched')")

    assert (
        json.loads(run("gpuferry", "cp", "a", "b", "--verify", "--json", **bare).stdout)["bytes"] == 1_000_001
    )
    bench = run("gpuferry", "bench", "--folder=.", "--io_size=1M", "--multi_process=2", "--json", **bare)
    assert len(json.loads(bench.stdout)["mappings"]) == 2
    run("gpuferry", "nonsense", status=2, **bare)
    run("python", ROOT / "examples/round_trip.py", "c", **bare)
    assert (folder / "b").read_bytes() == noise(1, 1_000_001)


def test_importing_loads_no_framework():
    code = "import gpuferry.deepspeed, sys; print({'torch', 'numpy', 'deepspeed'} & set(sys.modules))"
    assert run(sys.executable, "-c", code, GPUFERRY_DEEPSPEED="1").stdout == "set()\n"


def test_the_stub_matches_the_native_module(folder):
    (folder / "allowed").write_text(
        "gpuferry._native.__all__\ngpuferry._native.Buffer.__(buffer|delitem)__\n"
    )
    (folder / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\n")
    flags = "--allowlist=allowed", "--mypy-config-file=mypy.ini", "--ignore-unused-allowlist"
    run(BIN / "stubtest", "gpuferry._native", *flags, cwd=folder)


def test_stock_grpcio_reads_a_file_with_only_the_proto(daemon, folder):
    (folder / "f").write_bytes(b"over plain gRPC")
    outputs = f"--python_out={folder}", f"--grpc_python_out={folder}"
    run(sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/gpuferry/v1", *outputs, "ferry.proto")
    example = ROOT / "examples/plain_grpc.py"
    assert run(
        sys.executable, example, daemon.socket, "data", "f", "15", PYTHONPATH=str(folder)
    ).stdout.endswith("b'over plain gRPC'\n")
