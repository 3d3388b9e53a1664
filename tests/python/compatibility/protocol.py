"""Reads the protocol of a source tree, to compare it with another and to call a daemon without our client."""

import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from releases import output_of


@cache
def compiled(source: Path) -> Any:
    with tempfile.NamedTemporaryFile() as output:
        flags = f"-I{source}/proto", f"--descriptor_set_out={output.name}"
        output_of(sys.executable, "-m", "grpc_tools.protoc", *flags, "gpuferry/v1/ferry.proto")
        [file] = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    return file


def of_types(prefix: str, messages: Any, enums: Any) -> Iterator[str]:
    for enum in enums:
        yield from (f"{prefix}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        yield f"message {prefix}.{message.name}"
        for field in message.field:
            kind = f"{field.Label.Name(field.label)} {field.type_name or field.Type.Name(field.type)}"
            group = message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else None
            yield f"{kind} {prefix}.{message.name}.{field.name} = {field.number}, in the oneof {group}"
        yield from of_types(f"{prefix}.{message.name}", message.nested_type, message.enum_type)


def declarations(source: Path) -> set[str]:
    """A line for each message, field, enum value and RPC."""
    file = compiled(source)
    return set(of_types(file.package, file.message_type, file.enum_type)) | {
        f"rpc {file.package}.{service.name}.{rpc.name}({'stream ' * rpc.client_streaming}{rpc.input_type}) "
        f"returns ({'stream ' * rpc.server_streaming}{rpc.output_type})"
        for service in file.service
        for rpc in service.method
    }


@cache
def types(source: Path) -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(compiled(source))
    return pool


def ask(socket: str, rpc: str, source: Path) -> Any:
    """Sends an empty request. Of the response it keeps the fields that the source's protocol has."""
    with grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")]) as channel:
        encoded = channel.unary_unary(f"/gpuferry.v1.Ferry/{rpc}")(b"", timeout=60)
    kind = message_factory.GetMessageClass(types(source).FindMessageTypeByName(f"gpuferry.v1.{rpc}Response"))
    response = kind.FromString(encoded)
    response.DiscardUnknownFields()
    return response
