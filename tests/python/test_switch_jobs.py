"""Real fine-tunes that know nothing of gpuferry, each killed and resumed with and without `gpuferry run`."""

import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import hf_hub_download
from support import PROGRAMS, evict, run, traffic
from switched import reported

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
TORCHRUN += "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def killed_and_resumed(start, framework, folder):
    """Returns both runs, and the bytes of the files that they had to load. Each finds its files cold."""
    (model := folder / "model").mkdir(parents=True)
    (output := folder / "output").mkdir()
    for name in "config.json", "model.safetensors":
        shutil.copyfile(hf_hub_download(MODEL, name), model / name)
    launcher, killed = (TORCHRUN, 1) if framework == "fsdp" else ((), -signal.SIGKILL)
    command, runs, loaded = (
        [sys.executable, *launcher, PROGRAMS / "fine_tune.py", framework, model, output],
        [],
        0,
    )
    for last, status in (["3"], killed), ([], 0):
        loaded += size_of(files_in(folder))
        for path in files_in(folder):
            evict(path)
        runs.append(start(*command, *last, status=status, CUDA_VISIBLE_DEVICES=""))
    return runs, loaded


def losses(runs):
    return [loss for done in runs for loss in re.findall(r"^loss (\d) (\S+)$", done.stdout, re.MULTILINE)]


@pytest.mark.parametrize("framework", ["trainer", "lightning", "deepspeed", "fsdp"])
def test_an_unedited_job_has_the_losses_of_stock_and_its_bytes_go_through_the_daemon(
    ferry, folder, framework
):
    with ThreadPoolExecutor(1) as pool:
        stock = pool.submit(killed_and_resumed, run, framework, folder / "stock")
        runs, loaded = killed_and_resumed(reported, framework, folder / "ours")
    assert losses(runs) == losses(stock.result()[0])
    assert [step for step, _ in losses(runs)] == list("123345") and len(set(losses(runs))) >= 5

    saved = files_in(folder / "ours/output")
    names = [{path.relative_to(folder / it) for path in files_in(folder / it)} for it in ("ours", "stock")]
    assert names[0] == names[1] and size_of(saved) > 400 << 20
    shares = traffic(ferry, "write") / size_of(saved), traffic(ferry, "read") / loaded
    print(f"{framework}: saved {shares[0]:.2%}, loaded {shares[1]:.2%}")
    # A file that is read twice could hide one that the daemon never read, so the report must agree.
    assert min(*shares, *(it.share_of_daemon() for it in runs)) >= 0.95
