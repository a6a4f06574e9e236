"""A server on a free port of this machine, for the length of a measurement."""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_LIMIT_SECONDS = 300
Json = dict[str, Any]


@dataclass(frozen=True)
class Server:
    url: str

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=60) as response:
            return str(response.read().decode())

    def post(self, path: str, body: Json) -> Json:
        data = json.dumps({"model": "bench", **body}).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as response:
            return dict(json.load(response))


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/roundhouse")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser


def roundhouse(options: argparse.Namespace, model: str, *flags: str) -> list[str]:
    command = [str(options.binary), "serve", model, "--name", "bench", "--device", "cpu"]
    return [*command, "--threads", str(options.threads), "--listen", "127.0.0.1:{port}", *flags]


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    """Runs `command`, with a port in place of `{port}`, and waits until it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [word.replace("{port}", str(port)) for word in command]
    server, start = Server(f"http://127.0.0.1:{port}"), time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                try:
                    server.get("/health")
                    break
                except OSError:
                    if process.poll() is not None or time.monotonic() - start > START_LIMIT_SECONDS:
                        sys.exit(f"this did not start: {' '.join(command)}")
                    time.sleep(0.05)
            yield server
        finally:
            process.kill()
