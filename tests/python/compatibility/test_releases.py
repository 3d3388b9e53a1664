"""What each released commit offered, or wrote, still works. released-commits.txt lists the commits."""

import json
import os
import re
import subprocess
import sys
from functools import cache

import gpuferry.safetensors
import griffe
import protocol
import pytest
import rust_api
import torch.distributed.checkpoint as dcp
from gpuferry.checkpoint import Reader
from releases import COMMITS, HERE, Release, require_commit, write_api
from support import GPUFERRY, MIB, ROOT, Daemon, eventually, noise, raw, run
from tensors import tensors

# The settings that the first release had beyond those in the file that it shipped. None has its default.
OTHER_SETTINGS = """
socket = "s.sock"
socket_mode = "660"
socket_group = "{group}"
profile_directory = "{folder}/profiles"
peer_directory = "{folder}/peers"
limits.connections = 101
limits.connections_per_user = 102
limits.buffers_per_user = 103
limits.registered_bytes_per_user = "104G"
limits.open_files_per_user = 105
limits.credits = 1060
limits.segments = 107
limits.message_bytes = "8M"
"""


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module", params=COMMITS, ids=lambda commit: commit[:7])
def release(request):
    release = Release(request.param)
    release.build_once()
    assert release.name in run(release.program, "--version").stdout
    return release


class DaemonOf(Daemon):
    def __init__(self, program, folder, settings=None, **environment):
        self.program, self.settings = program, settings
        super().__init__(folder, **environment)

    def command(self):
        if self.settings:
            self.config.write_text(self.settings)
        return [self.program, *super().command()[1:]]


@pytest.fixture(scope="module")
def rust_promises(tmp_path_factory):
    write_api(ROOT, folder := tmp_path_factory.mktemp("api"))
    return rust_api.promises(folder)


def test_the_rust_api_is_kept(release, rust_promises):
    released = rust_api.promises(release.api)
    assert "gpuferry_client::blocking::Client::run" in released
    found = rust_api.breaks(released, rust_promises)
    # The protocol may gain fields, values and RPCs, and its generated types gain them too.
    growth = rust_api.CAN_BUILD, rust_api.CAN_MATCH, rust_api.CAN_IMPLEMENT
    for what in [it for it in found if it.startswith("gpuferry_proto::") and it.endswith(growth)]:
        if what in rust_promises:
            del found[what]
    assert not found, "\n".join(f"{what} {how}" for what, how in found.items())


def is_set_by_init(attribute):
    return attribute.labels == {"instance-attribute"} and attribute.value is not None


def test_the_python_signatures_are_kept(release):
    paths = release.python_path, ROOT / "client/python"
    old, new = (griffe.load("gpuferry", search_paths=[path], allow_inspection=False) for path in paths)
    assert "timeout" in old["Future.result"].parameters
    # It holds the loaders' keywords.
    old["safetensors.Selection"].public = True
    found = griffe.find_breaking_changes(old, new)
    # griffe misses an attribute that `__init__` assigns together with others, and would call it removed.
    problems = [it.explain() for it in found if not (it.obj.is_attribute and is_set_by_init(it.obj))]
    assert not problems, "\n".join(problems)


def test_the_protocol_is_kept(release):
    lost = protocol.declarations(release.source) - protocol.declarations(ROOT)
    assert not lost, "\n".join(sorted(lost))


@cache
def help_of(program, command):
    return run(program, *command, "--help").stdout


def subcommands(program, command=()):
    yield command
    listed = help_of(program, command).partition("\nCommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (?!help )(\S+)", listed, re.M):
        yield from subcommands(program, (*command, name))


def parameters(program, command):
    """Each flag and argument in the help, with the shape of its value."""
    heads = re.findall(r"^ {2,6}([-<\[].*?)(?:  |$)", help_of(program, command), re.M)
    return {re.sub(r"\b[A-Z][A-Z_:=]+\b|(?<=<)\w", "", part) for head in heads for part in head.split(", ")}


@cache
def knows(program, command, flag):
    # The last word makes sure that the command does not run.
    errors = run(program, *command, f"{flag}=x", "--no-such-flag", status=2).stderr
    return not re.search(f"unexpected argument '{flag}'|{flag} is not a known argument", errors)


def test_every_command_and_flag_is_kept(release):
    # This test starts it hundreds of times, and the wheel's command would start Python each time.
    program = os.environ.get("GPUFERRY_TEST_PROGRAM", GPUFERRY)
    commands = list(subcommands(release.program))
    assert ("trace", "merge") in commands
    for command in commands:
        released = parameters(release.program, command)
        assert "--socket <>" in released and not released - parameters(program, command), command
        # The help does not show that a flag may be spelled with dashes or with underscores.
        names = re.findall(r"--(\w+[-_][-\w]+)", " ".join(released))
        spellings = {f"--{name.replace(*swap)}" for name in names for swap in ("-_", "_-")}
        lost = [it for it in spellings if not knows(program, command, it)]
        lost = [it for it in lost if knows(release.program, command, it)]
        assert not lost and not knows(program, command, "--never-a-flag"), command
    # The help hides these. Packaging uses the first, and a client starts its private daemon with the second.
    assert help_of(program, ("man-pages",)) and knows(program, ("serve",), "--private")


def test_the_released_configuration_means_the_same(release, folder):
    shipped = release.source / "deploy/gpuferry.toml"
    run(GPUFERRY, "serve", "--check", "--config", shipped)
    settings = re.sub(r"^#(?=\S)", "", shipped.read_text(), flags=re.M)
    changes = {
        "/mnt/nvme0": str(folder),
        ":940{node}": ":0",
        '"adm"': f'"{os.getegid()}"',
        'engine = "auto"': 'engine = "threads"',
        "accept_descriptors = true": "accept_descriptors = false",
        "read_only = false": "read_only = true",
    }
    for old, new in changes.items():
        assert old in settings
        settings = settings.replace(old, new)
    settings = OTHER_SETTINGS.format(folder=folder, group=os.getegid()) + settings
    (folder / "peers").mkdir()

    def meaning(program):
        with DaemonOf(program, folder, settings) as daemon:
            described = protocol.ask(daemon.socket, "Describe", release.source)
            for field in "version", "pid", "engine_reason":
                described.daemon.ClearField(field)
            return described.daemon, os.stat(daemon.socket).st_mode & 0o777

    described, mode = meaning(GPUFERRY)
    assert (described, mode) == meaning(release.program)
    assert (described.limits.segments, described.folders[0].read_only, mode) == (107, True, 0o660)


def test_a_profile_that_the_release_wrote_is_used(release, folder):
    (folder / "sweep.json").write_text('{"block_size": ["64K"], "queue_depth": [3], "io_parallel": [2]}')
    flags = "--nvme_dir=data:", "--io_size=1M", "--sweep_config=sweep.json", "--no_write", "--apply"

    def profiles(daemon):
        return list(protocol.ask(daemon.socket, "Describe", release.source).drives)

    with DaemonOf(release.program, folder, STATE_DIRECTORY=str(folder)) as old:
        for memory in [], ["--gpu"]:
            run(release.program, "tune", *flags, *memory, cwd=folder, GPUFERRY_SOCKET=old.socket)
        written = profiles(old)
    with DaemonOf(GPUFERRY, folder, STATE_DIRECTORY=str(folder)) as new:
        [drive] = profiles(new)
    assert [drive] == written
    for tuned in drive.profile.host, drive.profile.gpu:
        assert (tuned.tuning.block_size, tuned.tuning.queue_depth) == (64 << 10, 3)


def test_a_checkpoint_and_a_safetensors_file_that_the_release_wrote_open(release, daemon, folder):
    with DaemonOf(release.program, folder) as old:
        variables = {"PYTHONPATH": str(release.python_path), "GPUFERRY_SOCKET": old.socket}
        assert release.name in run(sys.executable, HERE / "tensors.py", folder, **variables).stdout

    def plain(state):
        return {name: (tensor.dtype, tensor.shape, raw(tensor)) for name, tensor in state.items()}

    for name in "sync", "async", "from-gpu":
        for device in "cpu", "cuda":
            loaded = {"tensors": tensors(2, device), "step": None}
            dcp.load(loaded, storage_reader=Reader(folder / name))
            assert (plain(loaded["tensors"]), loaded["step"]) == (plain(tensors(1)), 7)
    assert plain(gpuferry.safetensors.load_file(folder / "model.safetensors")) == plain(tensors(1))
    with gpuferry.safetensors.safe_open(folder / "model.safetensors") as file:
        assert file.metadata() == {"step": "7"}


@pytest.mark.parametrize("older", ["client", "daemon"])
def test_a_client_and_a_daemon_of_different_ages_work_together(release, folder, older):
    programs = release.program, GPUFERRY
    client, server = programs if older == "client" else reversed(programs)
    with DaemonOf(server, folder) as daemon:
        variables = {"GPUFERRY_SOCKET": daemon.socket, "cwd": folder}
        variables["PYTHONPATH"] = str(release.python_path) if older == "client" else ""

        def has_used_a_ring():
            version = run(sys.executable, HERE / "transfers.py", **variables).stdout
            assert (release.name in version) == (older == "client")
            return any(
                drive.ring_reads for drive in protocol.ask(daemon.socket, "Stats", release.source).drives
            )

        eventually("small reads go through a ring", has_used_a_ring)

        (folder / "a").write_bytes(data := noise(1, 5 * MIB + 3))
        for flags in [], ["--device=0"], ["--route=staged"], ["--route=gds"]:
            run(client, "cp", "a", "b", "--verify", *flags, **variables)
            assert (folder / "b").read_bytes() == data
            (folder / "b").unlink()
        status = json.loads(run(client, "status", "--json", **variables).stdout)
        assert (release.name in status["version"]) == (older == "daemon")
        assert {total["route"] for total in status["traffic"] if total["bytes"]} == {"host", "staged", "gds"}


def test_a_shallow_clone_fetches_a_release_and_a_missing_one_names_the_remedy(tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    git("init", "--quiet", "origin")
    for message in "released", "later":
        git("-C", "origin", "commit", "--quiet", "--allow-empty", "--message", message)
    git("clone", "--quiet", "--depth=1", f"file://{tmp_path}/origin", "clone")
    released = git("-C", "origin", "rev-parse", "HEAD~")
    require_commit(released, tmp_path / "clone")
    assert git("-C", "clone", "log", "--format=%s", released) == "released"
    with pytest.raises(RuntimeError, match="git fetch --unshallow"):
        require_commit("1" * 40, tmp_path / "clone")
