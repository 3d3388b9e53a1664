"""Loads more files than `ulimit -n 1024` lets anyone hold, with a private daemon: many_files.py FOLDER"""

import json
import multiprocessing
import os
import resource
import sys

import gpuferry.safetensors as ours
import safetensors.torch as theirs
import torch

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
os.chdir(sys.argv[1])
ferry = ours.default_client()
assert ferry.is_private


def check_descriptors():
    counts = [len(os.listdir(f"/proc/{process}/fd")) for process in ("self", ferry.daemon_pid)]
    assert max(counts) < 200, counts


def grid(number):
    return torch.arange(12).view(3, 4) + number


os.mkdir("shards")
names = {str(number): f"model-{number + 1:05}-of-01433.safetensors" for number in range(1433)}
for name, file in names.items():
    theirs.save_file({name: grid(int(name))}, f"shards/{file}")
with open("shards/model.safetensors.index.json", "w") as index:
    json.dump({"weight_map": names}, index)
expected = {name: grid(int(name)).tolist() for name in names}
assert {name: it.tolist() for name, it in ours.load_file("shards").items()} == expected
some = dict(list(expected.items())[:250])
for name, tensor in ours.iter_tensors("shards", "cuda", keys=some):
    assert tensor.cpu().tolist() == some.pop(name)
    check_descriptors()
assert not some

theirs.save_file({"w": torch.arange(300_000)}, "large")
kept = [ours.load_file("large")["w"][:1] for _ in range(300)]
check_descriptors()
del kept

files = [ours.safe_open(f"shards/{file}", "pt") for file in list(names.values())[:1100]]
check_descriptors()

# The first files have long been closed. Nothing that happens to their paths may change what they read.
os.chdir("shards")
theirs.save_file({"0": grid(-1)}, "newer")
os.replace("newer", names["0"])
os.remove(names["1"])
os.rename(names["2"], "renamed")
os.replace(names["4"], names["3"])


def check_files():
    for number in [*range(10), 1099]:
        file, name = files[number], str(number)
        assert torch.equal(file.get_tensor(name), grid(number))
        assert torch.equal(file.get_slice(name)[1:, 1::2], grid(number)[1:, 1::2])
    check_descriptors()


check_files()
os.remove(names["1099"])
child = multiprocessing.get_context("fork").Process(target=check_files)
child.start()
child.join()
assert child.exitcode == 0
print("all loaded")
