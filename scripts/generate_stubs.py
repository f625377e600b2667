"""Compiles proto/ into agent/capacity_agent/wire/v1, or into the directory given as the argument."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).parents[1]
# protoc derives the Python package from the path of the .proto file.
PROTO_PACKAGE_PATTERN = re.compile(r"(from |')capacity\.v1(?= import|\.\w+_pb2')")


def generate_stubs(output_directory):
    """Compile the protos, and write the Python modules and type stubs to `output_directory`."""
    protos = sorted(path.relative_to(REPO / "proto") for path in (REPO / "proto").rglob("*.proto"))
    plugin_directory = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as temporary_directory:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
        protoc += [f"--plugin={plugin_directory}/protoc-gen-{name}" for name in ("mypy", "mypy_grpc")]
        protoc += [f"--{kind}_out={temporary_directory}" for kind in ("python", "grpc_python")]
        protoc += [f"--{kind}_out=quiet:{temporary_directory}" for kind in ("mypy", "mypy_grpc")]
        subprocess.run([*protoc, *protos], cwd=REPO / "proto", check=True)
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / "__init__.py").write_text('"""Generated from proto/ by `make generate`."""\n')
        for path in Path(temporary_directory, "capacity", "v1").iterdir():
            if path.name.startswith("decision_pb2_grpc"):  # decision.proto defines no service.
                continue
            text = PROTO_PACKAGE_PATTERN.sub(r"\1capacity_agent.wire.v1", path.read_text())
            (output_directory / path.name).write_text(text)


if __name__ == "__main__":
    generate_stubs(Path(sys.argv[1]) if sys.argv[1:] else REPO / "agent/capacity_agent/wire/v1")
