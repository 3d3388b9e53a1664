"""The command line of `benches/run`. It needs no package, so that it can be checked before any install."""

import argparse
from pathlib import Path

from harness import ROOT

# Each section's function in `sections`, and what it measures.
USUAL = {
    "sequential": ("sequential.one_gibibyte", "read and overwrite of 1 GiB, against fio"),
    "large": ("sequential.ten_gibibytes", "the same with 10 GiB"),
    "random": ("small.random_reads", "4 KiB and 64 KiB reads, against fio"),
    "recording": ("recording.small_reads", "4 KiB reads while they are recorded"),
    "files": ("files.batch", "2,000 small files, against a pool of threads"),
    "clients": ("sharing.clients", "16 clients against one"),
    "drives": ("drives.eight", "one client and eight drives, against one drive"),
    "urgent": ("sharing.urgent", "an urgent reader beside a bulk writer, against fio"),
    "aio": ("aio.pinned", "speed and CPU from Python, against DeepSpeed"),
    "ordinary": ("aio.ordinary", "an ordinary tensor, against a pinned one"),
    "batches": ("aio.batches", "batches of small reads from Python, against DeepSpeed"),
    "libraries": ("libraries.whole_file", "read and overwrite from Python, against NIXL and KvikIO"),
    "kv-cache": ("libraries.kv_cache", "scattered reads beside writes, against NIXL and KvikIO"),
    "load": ("loading.cold", "a cold safetensors load"),
    "load-idle": ("loading.after_idling", "the same into memory that a guest has given back"),
    "load-warm": ("loading.warm", "a safetensors load from the page cache"),
    "save": ("saving.durable", "a durable checkpoint"),
    "stall": ("saving.stall", "how long an async save holds training up"),
    "pretrained": ("switch.pretrained", "from_pretrained under the switch, cold and warm"),
    "torch": ("switch.torch_files", "torch.save and torch.load of 2 GiB under the switch"),
    "start-up": ("switch.start_up", "what the switch adds to the start of Python"),
    "cp": ("copying.cold", "a cold, durable copy of 4 GiB"),
    "cp-small": ("copying.small_files", "a durable copy of 20,000 small files, against cp -r and sync"),
    "idle": ("idle.cost", "CPU and memory of an idle daemon"),
    "ceiling": ("ceiling.per_chunk", "the I/O thread's cost for each chunk"),
    "gpu": ("gpu.transfers", "reads and writes of GPU memory, against a pinned copy"),
    "gpu-load": ("gpu.loads", "a model loaded to a GPU, against other loaders"),
    "gpu-compute": ("gpu.slowdowns", "how much reads slow a matrix-multiply loop"),
}
ON_REQUEST = {
    "aio-large": ("aio.large", "10 GiB from Python, against DeepSpeed; needs 20 GiB of disk"),
    "new-buffer": ("sharing.new_buffer", "an urgent reader beside the first transfers on a 4 GiB buffer"),
    "queues": ("sharing.queues", "the urgent reader at other queue times, and fio at other depths"),
    "shares": ("sharing.shares", "a deep job beside a shallow one, against the deep job alone"),
    "load-more": ("loading.others", "a load's peak memory, and many small tensors"),
    "together": ("cache.together", "eight processes that load one model from a slow source, against one"),
    "cache": ("cache.hits", "a load from the cache after a restart, against the local drive"),
    "cache-drives": ("cache.drives", "a load from two cache drives, against one"),
    "numpy": ("switch.arrays", ".npy files in a DataLoader, against NumPy"),
    "c-api": ("c_api.reads", "large and small reads from C, against the Rust client"),
    "overlap": ("overlap.stages", "whether drive and copy overlap, on the CUDA double"),
    "aio-more": ("aio.others", "the sections ordinary and batches together"),
}
SECTIONS = USUAL | ON_REQUEST


def listing(title: str, sections: dict[str, tuple[str, str]]) -> str:
    return f"{title}:\n" + "".join(f"  {name:<13}{what}\n" for name, (_, what) in sections.items()) + "\n"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benches/run",
        description="Measures gpuferry against its peers, as root. It needs 11 GiB of memory and of disk.",
        epilog=listing("sections", USUAL)
        + listing("only when named", ON_REQUEST)
        + "GPUFERRY_BIN names a gpuferry to use instead of building one. The exit status is 1 if a\n"
        + "section failed; a missed target is a result, and no failure.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, help="a directory on the drive, which every user can reach")
    add("--only", nargs="+", choices=SECTIONS, default=list(USUAL), metavar="NAME", help="sections to run")
    add("--rounds", type=int, metavar="N", help="the least turns for each contender: 7, or 2 with --quick")
    add(
        "--seconds",
        type=float,
        metavar="N",
        help="how long a race may go on until its 95%% interval is within 5%%: 60, or 0 if quick or short",
    )
    add("--quick", action="store_true", help="tiny sizes: a smoke test, and not a measurement")
    add(
        "--short",
        action="store_true",
        help="GPU sections fit their sizes to the drive, and skip fio and DeepSpeed",
    )
    add("--out", type=Path, metavar="FOLDER", help="results to add to: target/benches, or benches-quick")
    add("--no-install", action="store_true", help="leave the peers and the installed wheel as they are")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is no directory")
    if options.rounds is None:
        options.rounds = 2 if options.quick else 7
    if options.seconds is None:
        options.seconds = 0 if options.quick or options.short else 60
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.out = options.out or ROOT / "target" / ("benches-quick" if options.quick else "benches")
    return options


if __name__ == "__main__":
    parse()
