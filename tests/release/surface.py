"""Describes what users depend on as lines of text. A later release may only add lines.

Run as a program, it prints the lines for the `sluice` package on PYTHONPATH.
"""

import importlib
import inspect
import re
import sys
import tempfile
from pathlib import Path

from builds import output_of


def compile_schemas(source):
    """The bytes of a FileDescriptorSet of a tree's schemas."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "schemas"
        files = sorted(source.glob("proto/**/*.proto"))
        output_of("protoc", f"-I{source}", f"--descriptor_set_out={out}", *files)
        return out.read_bytes()


def proto_lines(build):
    from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

    def lines_of(scope, messages, enums):
        for enum in enums:
            yield from (f"proto {scope}.{enum.name}.{v.name} = {v.number}" for v in enum.value)
        for message in messages:
            name = f"{scope}.{message.name}"
            for field in message.field:
                kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
                if field.label == field.LABEL_REPEATED:
                    kind += " repeated"
                if field.HasField("oneof_index"):
                    kind += f" in {message.oneof_decl[field.oneof_index].name}"
                yield f"proto {name}.{field.name} = {field.number} {kind}"
            yield from lines_of(name, message.nested_type, message.enum_type)

    for file in FileDescriptorSet.FromString(compile_schemas(build.source)).file:
        yield from lines_of(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type
                gives = "stream " * rpc.server_streaming + rpc.output_type
                yield f"proto {file.package}.{service.name}/{rpc.name}({takes}) {gives}"


def flag_lines(build):
    def help_of(command):
        program, *words = command.split()
        return output_of(build.program(program), *words, "--help")

    subcommands = re.findall(r"^  (\w+) ", help_of("sluice").split("Subcommands:")[1], re.M)
    for command in ("pserver", "trainer", "sluice", *(f"sluice {name}" for name in subcommands)):
        for names, value in re.findall(r"^  (-\S+)(?: (\S+))?", help_of(command), re.M):
            yield from (f"flag {command} {name}" for name in names.split(","))
            if "=" in value:
                yield f"flag {command} {names} defaults to {value.split('=', 1)[1]}"


def signature_lines(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    yield f"python {name} requires ({', '.join(required)})"
    for index, parameter in enumerate(parameters):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name != "self":
            yield f"python {name} takes {parameter.name} at {index}"
        if parameter.default is not parameter.empty:
            yield f"python {name} takes {parameter.name}={parameter.default!r}"


def python_lines():
    def is_ours(value):
        return (getattr(value, "__module__", None) or "").startswith("sluice")

    for module in map(importlib.import_module, ("sluice", "sluice.torch")):
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            yield f"python {name}"
            if inspect.isfunction(value):
                yield from signature_lines(name, value)
            if not inspect.isclass(value):
                continue
            for base in value.__mro__[1:-1]:
                if not is_ours(base) or base.__name__ in module.__all__:
                    yield f"python {name} is a {base.__name__}"
            for key, member in inspect.getmembers(value):
                if key.startswith("_") and not key.endswith("__"):
                    continue
                if inspect.isroutine(member) and is_ours(member):
                    if not key.startswith("_") or key in ("__init__", "__enter__", "__call__"):
                        yield from signature_lines(f"{name}.{key}", member)
                elif isinstance(member, property) and is_ours(member.fget):
                    yield f"python {name}.{key}"


def lines(build, part):
    if part == "python":
        return output_of(sys.executable, __file__, env=build.python_environment()).splitlines()
    return list({"proto": proto_lines, "flag": flag_lines}[part](build))


PARTS = ("proto", "flag", "python")

if __name__ == "__main__":
    print("\n".join(python_lines()))
