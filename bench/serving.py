"""A server on a free port of this machine, for the length of a measurement."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_LIMIT_SECONDS = 300
Json = dict[str, Any]


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=60) as response:
            return str(response.read().decode())

    def post(self, path: str, body: Json) -> Json:
        data = json.dumps({"model": "bench", **body}).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as response:
            return dict(json.load(response))

    def processor_seconds(self) -> float:
        """User and system. This is the number of the clock that `clock_getcpuclockid` gives on Linux."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def mib(self, field: str = "VmRSS") -> float:
        return int(Path(f"/proc/{self.pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    def peak_mib(self) -> float:
        return self.mib("VmHWM")


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/dist/roundhouse")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser


def roundhouse(options: argparse.Namespace, model: str | Path, *flags: str) -> list[str]:
    command = [str(options.binary), "serve", str(model), "--name", "bench", "--device", "cpu"]
    # Random models repeat themselves, so drafts would flatter them.
    command += [] if "--speculate" in flags else ["--speculate", "0"]
    return [*command, "--threads", str(options.threads), "--listen", "127.0.0.1:{port}", *flags]


@contextmanager
def serving(
    command: Sequence[str],
    config: str = "",
    ready: Callable[[Server], object] = lambda server: server.get("/health"),
    output: IO[str] | int = subprocess.DEVNULL,
) -> Iterator[Server]:
    """Runs `command`, and waits until `ready` succeeds. It and `config` may name `{port}` and `{config}`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        file, start = Path(folder, "config"), time.monotonic()
        config, *command = (
            text.replace("{port}", str(port)).replace("{config}", str(file)) for text in [config, *command]
        )
        file.write_text(config)
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            try:
                while True:
                    try:
                        ready(server := Server(port, process.pid))
                        break
                    except OSError:
                        if process.poll() is not None or time.monotonic() - start > START_LIMIT_SECONDS:
                            sys.exit(f"this did not start: {' '.join(command)}")
                        time.sleep(0.01)
                yield server
            finally:
                process.kill()
