#!/usr/bin/env python3
"""Times every feature through the APIs that users call, small and large, and lists the worst gaps to a peer first.

The gateway's half needs nginx, and has Redis and PostgreSQL too under `.ci/stores`. The engine's half needs llama.cpp
and smol-q8_0.gguf in $PEERS, and the packages gguf and safetensors.
"""

import importlib
import random
from pathlib import Path

from compare import PEERS
from features import gateway
from features.report import print_table
from serving import arguments


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--half", choices=["gateway", "engine"], help="leave the other out")
    parser.add_argument("--only", default="", help="time only the rows whose names have this")
    parser.add_argument("--llama-server", type=Path, default=PEERS / "native/bin/llama-server")
    options = parser.parse_args()
    random.seed(1)
    if options.half != "engine":
        print_table("processor time, ms", "nginx", gateway.measure(options.binary.resolve(), options.only))
    if options.half != "gateway":
        print_table("elapsed time, ms", "llama.cpp", importlib.import_module("features.engine").measure(options))


if __name__ == "__main__":
    main()
