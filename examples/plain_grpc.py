"""Reads the start of a file with grpcio alone: plain_grpc.py SOCKET FOLDER PATH LENGTH

First: python -m grpc_tools.protoc -Iproto/gpuferry/v1 --python_out=. --grpc_python_out=. ferry.proto
and put that directory on PYTHONPATH.
"""

import fcntl
import os
import queue
import socket
import sys
from typing import Any

import ferry_pb2 as wire
import ferry_pb2_grpc
import grpc

path, folder, name, length = sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4])

# Without this option, gRPC sends the socket's path as the authority, and the daemon resets the stream.
channel = grpc.insecure_channel(f"unix:{path}", options=[("grpc.default_authority", "localhost")])
daemon = ferry_pb2_grpc.FerryStub(channel)
print("folders:", [it.name for it in daemon.Describe(wire.DescribeRequest()).daemon.folders])

requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
events = (event for response in daemon.Attach(iter(requests.get, None)) for event in response.events)


def ask(**command: Any) -> Any:
    requests.put(wire.AttachRequest(commands=[wire.Command(**command)]))
    event = next(event for event in events if not event.HasField("progress"))
    answer = getattr(event, event.WhichOneof("kind"))
    if answer.HasField("error"):
        raise OSError(answer.error.errno, answer.error.message)
    return answer


side = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
side.connect(f"{path}.fd")
side.send(wire.Descriptors(token=next(events).welcome.token).SerializeToString())
assert wire.SideEvent.FromString(socket.recv_fds(side, 512, 1)[0]).joined

memory = os.memfd_create("buffer", os.MFD_ALLOW_SEALING)
os.posix_fallocate(memory, 0, length)
fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
socket.send_fds(side, [wire.Descriptors(id=1).SerializeToString()], [memory])
try:
    ask(id=1, register_buffer={"host": {"descriptors": 1, "length": length}})
    file = {"path": {"folder": folder, "path": os.fsencode(name)}}
    done = ask(id=2, transfer={"file": file, "segments": [{"buffer": 1, "length": length}]})
    print(os.pread(memory, done.bytes, 0))
finally:
    requests.put(None)
