"""Compiles proto/convnet_config.proto into the descriptor that the package ships, so that users need no protoc."""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    output = sys.argv[1] if len(sys.argv) > 1 else ROOT / "convnet" / "formats" / "pbtxt" / "schema.desc"
    sys.exit(protoc.main(["protoc", f"-I{ROOT / 'proto'}", f"--descriptor_set_out={output}", "convnet_config.proto"]))
