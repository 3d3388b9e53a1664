"""A real profiler trace, merged with ours."""

import json
import signal
import subprocess

import torch
from support import GPUFERRY, MIB, run


def test_each_transfer_lies_inside_the_span_that_waited_for_it(ferry, folder):
    buffer = ferry.alloc(16 * MIB)
    for step in range(8):
        ferry.write(f"data:batch{step}", buffer).result()
    record = [GPUFERRY, "trace", "record", "-o", folder / "ours.json"]
    with subprocess.Popen(record, stderr=subprocess.PIPE, text=True) as recorder:
        assert any("Recording" in line for line in recorder.stderr)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for step in range(8):
                with torch.profiler.record_function(f"wait for batch{step}"):
                    ferry.read(f"data:batch{step}", buffer).result()
                torch.randn(300, 300).square().sum()
        recorder.send_signal(signal.SIGINT)
        assert "Recorded 8 transfers, and missed 0" in recorder.stderr.read()
    profile.export_chrome_trace(str(folder / "torch.json.gz"))

    run(GPUFERRY, "trace", "merge", "ours.json", "torch.json.gz", "-o", "all.json", cwd=folder)
    events = json.loads((folder / "all.json").read_text())["traceEvents"]
    spans = {
        event["name"]: (event["ts"], event["ts"] + event["dur"]) for event in events if event["ph"] == "X"
    }
    for step in range(8):
        (start, end), (first, last) = spans[f"wait for batch{step}"], spans[f"read data:batch{step}"]
        assert start < first < last < end
    assert "aten::randn" in spans
