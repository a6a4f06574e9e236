#!/usr/bin/env python3
"""Roundhouse beside llama.cpp: the same weights, threads and requests, over HTTP.

The two servers take turns, since a shared machine's speed drifts, and each one's best round counts.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PEERS = Path(os.environ.get("PEERS", Path.home() / ".cache/roundhouse-peers"))
MIB = 1 << 20
START_LIMIT_SECONDS = 300
# Ids that are plain words in the usual vocabularies. One is forced as every output token, because
# random weights would otherwise write broken UTF-8.
WORDS = range(1000, 20000)
FORCED = 260


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    tokens_in: int
    tokens_out: int

    @property
    def counted(self) -> int:
        return self.tokens_in if self.tokens_out == 1 else self.streams * self.tokens_out


WORKLOADS = [Workload("prefill", 1, 1024, 1), Workload("decode", 1, 2, 64), Workload("16 streams", 16, 32, 64)]


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    port: int

    def complete(self, tokens_in: int, tokens_out: int) -> None:
        """One request on a fresh random prompt, so that nothing is cached."""
        body = {
            "model": "bench",
            "prompt": random.choices(WORDS, k=tokens_in),
            "max_tokens": tokens_out,
            "temperature": 0,
            "ignore_eos": True,
            "logit_bias": {str(FORCED): 100},
        }
        url = f"http://127.0.0.1:{self.port}/v1/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as response:
            usage = json.load(response)["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (tokens_in, tokens_out):
            sys.exit(f"asked for {tokens_in} tokens in and {tokens_out} out, but the usage is {usage}")

    def tokens_a_second(self, work: Workload) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(work.streams) as pool:
            list(pool.map(lambda _: self.complete(work.tokens_in, work.tokens_out), range(work.streams)))
        return work.counted / (time.perf_counter() - start)

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


@contextmanager
def serving(command: Sequence[str]) -> Iterator[tuple[Server, float]]:
    """Runs a server, and gives the seconds from its start to its first token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.perf_counter()
    arguments = [word.replace("{port}", str(port)) for word in command]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(process, port)
            while True:
                try:
                    server.complete(2, 1)
                    break
                except (urllib.error.URLError, ConnectionError):
                    if process.poll() is not None or time.perf_counter() - start > START_LIMIT_SECONDS:
                        sys.exit(f"this did not start: {' '.join(arguments)}")
                    time.sleep(0.01)
            yield server, time.perf_counter() - start
        finally:
            process.kill()


def kv_mib(folder: Path, rounds: int) -> float:
    """The KV of all the requests, which Roundhouse keeps as its prefix cache."""
    config = json.loads((folder / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    per_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head
    tokens = sum(work.streams * ((work.tokens_in + work.tokens_out - 1) // 16 * 16) for work in WORKLOADS)
    return float(rounds * tokens * per_token / MIB)


def compare(folder: Path, gguf: Path, options: argparse.Namespace) -> None:
    threads = str(options.threads)
    ours = [str(ROOT / "target/release/roundhouse"), "serve", str(folder), "--name", "bench", "--device", "cpu"]
    ours += ["--threads", threads, "--listen", "127.0.0.1:{port}", *(["--isa", options.isa] if options.isa else [])]
    peer = [str(options.llama_server), "-m", str(gguf), "-t", threads, "-np", "16", "-c", "20480"]
    peer += ["--host", "127.0.0.1", "--port", "{port}"]

    def row(name: str, figures: Sequence[float], digits: int) -> None:
        print(f"| {folder.name} | {name} | {figures[0]:.{digits}f} | {figures[1]:.{digits}f} ", end="")
        print(f"| {figures[0] / figures[1]:.2f} |", flush=True)

    def start_time(command: Sequence[str]) -> float:
        with serving(command) as (_, seconds):
            return seconds

    # Both start from the page cache.
    for file in [gguf, *folder.glob("*.safetensors")]:
        subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)
    starts = [[start_time(command) for command in (ours, peer)] for _ in range(options.rounds)]
    row("start to first token, s", [min(column) for column in zip(*starts, strict=True)], 2)
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(command))[0] for command in (ours, peer)]
        for work in WORKLOADS:
            rounds = [[server.tokens_a_second(work) for server in servers] for _ in range(options.rounds)]
            row(f"{work.name}, tokens/s", [max(column) for column in zip(*rounds, strict=True)], 1)
        weights = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / MIB
        kv = kv_mib(folder, options.rounds)
        row(f"peak memory, MiB (weights {weights:.0f}, our KV {kv:.0f})", [server.peak_mib() for server in servers], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", nargs=2, action="append", type=Path, metavar=("FOLDER", "GGUF"), help="one model")
    parser.add_argument("--llama-server", type=Path, default=PEERS / "native/bin/llama-server")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isa", help="force one of Roundhouse's instruction sets")
    options = parser.parse_args()
    pairs = options.pair or [(PEERS / "models" / name, PEERS / f"models/{name}-bf16.gguf") for name in ("smol", "1b")]

    installer = ROOT.parent / "shared/bench/install-peers"
    needed = [options.llama_server, *(path for pair in pairs for path in pair)]
    if not options.pair and installer.exists() and not all(path.exists() for path in needed):
        subprocess.run([installer], check=True)
    if missing := [str(path) for path in needed if not path.exists()]:
        sys.exit(f"not found: {', '.join(missing)}; see --llama-server and --pair")
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)

    print("| model | measure | Roundhouse | llama.cpp | ratio |\n|---|---|---|---|---|")
    for folder, gguf in pairs:
        compare(folder, gguf, options)


if __name__ == "__main__":
    main()
