#!/usr/bin/env python3
"""What many tenants cost: a request among them, a revocation, and `kill -9`.

It needs `pip install blake3`. The engine is a stand-in that answers at once. For reports, see company.py.
"""

import argparse
import asyncio
import json
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3  # type: ignore[import-not-found, unused-ignore]

ROOT = Path(__file__).resolve().parent.parent
TENANTS, KEYS, MODELS = 10_000, 100_000, 3
CALLERS = 8
LIMITS = """requests_per_minute = 9_000_000
tokens_per_minute = 900_000_000
max_concurrent = 100
tokens_per_day = 9_000_000_000
cost_per_month = 1_000_000"""


def secret(key: int) -> str:
    return f"rh-{key:048x}"


def configure(folder: Path, tenants: int, engine: int, tokenizer: str, top: str = "") -> None:
    parts = [top, f'[backends.e]\ndriver = "llamacpp"\nurl = "http://127.0.0.1:{engine}"']
    for model in range(MODELS):
        parts.append(f'[models.m{model}]\nbackends = ["e"]\ntokenizer = "{tokenizer}"')
        parts.append("price = { input = 0.5, output = 1.5 }")
    parts += [f"[tenants.t{tenant}]\n{LIMITS}" for tenant in range(tenants)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "roundhouse.toml").write_text("\n".join(parts))


def run(binary: Path, folder: Path, arguments: str) -> str:
    return subprocess.run([binary, *arguments.split()], cwd=folder, check=True, capture_output=True, text=True).stdout


def fill(binary: Path, folder: Path, keys: int) -> None:
    """Ten keys to a tenant."""
    if json.loads(run(binary, folder, "keys list --tenant t0 --json"))["data"]:
        return
    with closing(sqlite3.connect(folder / "roundhouse.db")) as store, store:
        store.execute("PRAGMA journal_mode = delete")
        store.executemany(
            "INSERT INTO roundhouse_keys (id, digest, tenant, name, created, revision) VALUES (?, ?, ?, '', 0, ?)",
            ((f"key_{k:016x}", blake3(secret(k).encode()).hexdigest(), f"t{k // 10}", k + 1) for k in range(keys)),
        )
        store.execute("UPDATE roundhouse_schema SET key_revision = ?", (keys,))


async def read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = head.partition(b"content-length:")[2].partition(b"\r")[0]
    return head, await reader.readexactly(int(length or 0))


async def engine(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    facts = '{"default_generation_settings": {"n_ctx": 4096}, "total_slots": 64, "data": [{"id": "m"}]}'
    token = 'data: {"content": "x", "tokens": [99], "stop": true, "stop_type": "limit", "tokens_predicted": 1}\n\n'
    try:
        while True:
            body = facts if (await read_message(reader))[0].startswith(b"get") else token
            writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


@dataclass
class Server:
    process: "subprocess.Popen[str]"
    port: int

    def processor_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    async def call(self, keys: Iterator[int], log: list[tuple[float, float]], stop_at: bytes = b"") -> None:
        """Sends a request with each key, and logs when it began and ended."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            for key in keys:
                body = json.dumps({"model": f"m{key % MODELS}", "prompt": list(range(100, 300)), "max_tokens": 1})
                began = time.time()
                writer.write(
                    f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {secret(key)}\r\n"
                    f"content-length: {len(body)}\r\n\r\n{body}".encode()
                )
                head, reply = await read_message(reader)
                if head.split()[1] == stop_at:
                    return
                if head.split()[1] != b"200":
                    sys.exit(reply.decode())
                log.append((began, time.time()))

    async def load(self, keys: Iterator[int], log: list[tuple[float, float]]) -> None:
        await asyncio.gather(*(self.call(keys, log) for _ in range(CALLERS)))


@contextmanager
def serve(binary: Path, folder: Path) -> Iterator[Server]:
    command = [str(binary), "serve", "--config", "roundhouse.toml", "--listen", "127.0.0.1:0", "--log", "warn"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield Server(process, int(process.stdout.readline().rpartition(":")[2]))
        finally:
            process.terminate()


def request_cost(server: Server, keys: int, requests: int) -> tuple[float, float]:
    """The server's processor time for a request with one of so many keys, and the median latency."""
    log: list[tuple[float, float]] = []
    before = server.processor_seconds()
    asyncio.run(server.load(iter(random.choices(range(keys), k=requests)), log))
    # The ledger's last batch counts too.
    time.sleep(0.6)
    return (server.processor_seconds() - before) / requests, statistics.median(end - began for began, end in log)


def compare_requests(binary: Path, one: Path, many: Path, requests: int, rounds: int) -> None:
    with serve(binary, one) as first, serve(binary, many) as second:
        # Every tenant's first request reads its spending, and makes its metrics.
        asyncio.run(first.load(iter([0] * 1000), []))
        asyncio.run(second.load(iter(range(0, KEYS, 10)), []))
        results: list[list[tuple[float, float]]] = [[], []]
        for _ in range(rounds):
            for server, keys, result in zip((first, second), (1, KEYS), results, strict=True):
                result.append(request_cost(server, keys, requests))
    for index, name in enumerate(["processor time of a request", "median latency"]):
        alone, among = (statistics.median(round[index] for round in result) * 1e6 for result in results)
        print(f"{name}: {alone:.0f} µs with one tenant, {among:.0f} µs with {TENANTS}: {among / alone:.2f}")


async def kill(binary: Path, folder: Path, server: Server) -> float:
    """How long before the kill the oldest request ended that the store lacks."""
    before = json.loads(run(binary, folder, "usage --json"))["data"][0]["output_tokens"]
    log: list[tuple[float, float]] = []
    load = asyncio.gather(*(server.call(iter(int, 1), log) for _ in range(CALLERS)), return_exceptions=True)
    await asyncio.sleep(random.uniform(1, 2))
    killed = time.time()
    server.process.kill()
    await load
    kept = int(json.loads(run(binary, folder, "usage --json"))["data"][0]["output_tokens"] - before)
    return killed - log[kept][1] if kept < len(log) else 0


async def revoke(binary: Path, folder: Path, server: Server, key: int) -> float:
    use = asyncio.create_task(server.call((key for _ in iter(int, 1)), [], stop_at=b"401"))
    await asyncio.sleep(random.random())
    began = time.time()
    await asyncio.to_thread(run, binary, folder, f"keys revoke key_{key:016x}")
    await use
    return time.time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="default: build a release")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=20_000, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not options.binary:
        subprocess.run(["cargo", "build", "--profile", "dist"], cwd=ROOT, check=True)
    binary = (options.binary or ROOT / "target/dist/roundhouse").resolve()
    loop = asyncio.new_event_loop()
    port = loop.run_until_complete(asyncio.start_server(engine, "127.0.0.1", 0)).sockets[0].getsockname()[1]
    threading.Thread(target=loop.run_forever, daemon=True).start()

    with tempfile.TemporaryDirectory() as scratch:
        one, many = Path(scratch, "one"), Path(scratch, "many")
        for folder, tenants, keys in [(one, 1, 10), (many, TENANTS, KEYS)]:
            configure(folder, tenants, port, options.tokenizer)
            fill(binary, folder, keys)
        compare_requests(binary, one, many, options.requests, options.rounds)
        lost, late = [], []
        for key in range(1, 6):
            with serve(binary, one) as server:
                lost.append(asyncio.run(kill(binary, one, server)))
            with serve(binary, one) as server:
                late.append(asyncio.run(revoke(binary, one, server, key)))
        print(f"kill -9, worst of {len(lost)}: {max(lost):.2f} s of usage lost")
        print(f"revocation, worst of {len(late)}: {max(late):.2f} s")


if __name__ == "__main__":
    main()
