"""Things that jobs do around their saves and loads. It knows nothing of gpuferry, and prints each result.

habits.py DIRECTORY
"""

import os
import signal
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

LARGE = torch.arange(2 << 20)


def cold(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def is_whole(file):
    return torch.load(file, weights_only=True).equal(LARGE)


def signalled(handler, work):
    """Runs the handler once, while a client connects or waits. Without gpuferry, it runs after the work."""

    def on_event(frame, event, function):
        is_connected = event == "call" and frame.f_code.co_name == "_close_with_worker"
        if is_connected or (event == "c_call" and function.__name__ == "result"):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, lambda *_: handler())
    sys.setprofile(on_event)
    work()
    if sys.getprofile():
        sys.setprofile(None)
        signal.raise_signal(signal.SIGUSR1)


def save_in_a_signal_handler():
    signalled(lambda: torch.save(LARGE, "inner"), lambda: torch.save(LARGE, "outer"))
    return is_whole("inner"), is_whole("outer")


def time_out_in_a_signal_handler():
    def time_out():
        raise TimeoutError("too slow")

    try:
        signalled(time_out, lambda: torch.save(LARGE, "slow"))
    except TimeoutError as error:
        return error


def save_to_a_temporary_file():
    with tempfile.NamedTemporaryFile(dir=".") as file:
        torch.save(LARGE, file.name)
        return is_whole(file)


def save_to_a_file_that_is_being_read():
    torch.save(LARGE + 1, "open")
    with open("open", "rb") as file:
        torch.save(LARGE, "open")
        return is_whole(file)


def round_trips(number):
    state = {"a": LARGE, "b": LARGE[:1000].clone()}
    torch.save(state, "state.pt")
    save_file(state, "state.safetensors")
    loads = torch.load(cold("state.pt"), weights_only=True), load_file(cold("state.safetensors"))
    return number * sum(it["a"][5] + it["b"][7] for it in loads)


def save_in_a_compiled_function():
    return torch.compile(round_trips, backend="eager")(torch.ones(()))


def save_in_a_function_transform():
    def loss(number):
        torch.save(LARGE, "f")
        return number * torch.load(cold("f"), weights_only=True)[5]

    return torch.func.grad(loss)(torch.ones(()))


def keep_a_staged_copy():
    kept, started = dcp.FileSystemWriter("unused").stage({"t": LARGE}), time.monotonic()
    dcp.async_save({"t": LARGE}, checkpoint_id="async").result()
    return list(kept), time.monotonic() - started < 100


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    warnings.simplefilter("ignore")
    for habit in (
        save_in_a_signal_handler,
        time_out_in_a_signal_handler,
        save_to_a_temporary_file,
        save_to_a_file_that_is_being_read,
        save_in_a_compiled_function,
        save_in_a_function_transform,
        keep_a_staged_copy,
    ):
        print(habit.__name__, habit())
