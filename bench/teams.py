#!/usr/bin/env python3
"""What many tenants cost: a request and a report on a full store, a revocation, and `kill -9`.

It needs `pip install blake3`, and 2 GB of disk. The engine is a stand-in that answers at once.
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
from datetime import UTC, datetime, timedelta
from pathlib import Path

from blake3 import blake3  # type: ignore[import-not-found, unused-ignore]

ROOT = Path(__file__).resolve().parent.parent
TENANTS, KEYS, RECORDS, MODELS = 10_000, 100_000, 10_000_000, 3
CALLERS = 8
DAY_MS = 86_400_000
MONTH_END = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
MONTH = (MONTH_END - timedelta(days=1)).replace(day=1)
LIMITS = """requests_per_minute = 9_000_000
tokens_per_minute = 900_000_000
max_concurrent = 100
tokens_per_day = 9_000_000_000
cost_per_month = 1_000_000"""
SUMS = "sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(output_tokens), sum(cost)"


def secret(key: int) -> str:
    return f"rh-{key:048x}"


def configure(folder: Path, tenants: int, engine: int, tokenizer: str) -> None:
    parts = [f'[backends.e]\ndriver = "llamacpp"\nurl = "http://127.0.0.1:{engine}"']
    for model in range(MODELS):
        parts.append(f'[models.m{model}]\nbackends = ["e"]\ntokenizer = "{tokenizer}"')
        parts.append("price = { input = 0.5, output = 1.5 }")
    parts += [f"[tenants.t{tenant}]\n{LIMITS}" for tenant in range(tenants)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "roundhouse.toml").write_text("\n".join(parts))


def run(binary: Path, folder: Path, arguments: str) -> str:
    return subprocess.run([binary, *arguments.split()], cwd=folder, check=True, capture_output=True, text=True).stdout


def fill(binary: Path, folder: Path, keys: int, records: int) -> None:
    """Ten keys to a tenant, and last month's records spread evenly over them."""
    if json.loads(run(binary, folder, "keys list --tenant t0 --json"))["data"]:
        return
    start, end = (int(moment.timestamp() * 1000) for moment in (MONTH, MONTH_END))
    with closing(sqlite3.connect(folder / "roundhouse.db")) as store, store:
        store.execute("PRAGMA journal_mode = delete")
        store.executemany(
            "INSERT INTO roundhouse_keys (id, digest, tenant, name, created, revision) VALUES (?, ?, ?, '', 0, ?)",
            ((f"key_{k:016x}", blake3(secret(k).encode()).hexdigest(), f"t{k // 10}", k + 1) for k in range(keys)),
        )
        store.execute("UPDATE roundhouse_schema SET key_revision = ?", (keys,))
        store.execute(f"""
            WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {records})
            INSERT INTO roundhouse_requests SELECT {start} + i * {end - start} / {RECORDS}, printf('%032x', i),
                't' || (i % {keys} / 10), printf('key_%016x', i % {keys}), NULL, 'm' || (i % {keys} % {MODELS}), 'e',
                200, 0, 50, 175000, 20, 500, 'done' FROM n""")
        store.execute(f"""
            INSERT INTO roundhouse_totals SELECT 0, time / {DAY_MS}, tenant, key, model,
                {SUMS.replace("sum(requests)", "count(*)")} FROM roundhouse_requests GROUP BY 2, 3, 4, 5""")
        for grain, source, day, key in [(1, 0, "day", "''"), (2, 0, start // DAY_MS, "key"), (3, 2, "day", "''")]:
            store.execute(f"""
                INSERT INTO roundhouse_totals SELECT {grain}, {day}, tenant, {key}, model, {SUMS}
                FROM roundhouse_totals WHERE grain = {source} GROUP BY 2, 3, 4, 5""")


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


def compare_requests(binary: Path, one: Path, many: Path, requests: int, rounds: int) -> None:
    with serve(binary, one) as first, serve(binary, many) as second:
        # Every tenant's first request reads its spending, and makes its metrics.
        asyncio.run(first.load(iter([0] * 1000), []))
        asyncio.run(second.load(iter(range(0, KEYS, 10)), []))
        results: list[list[tuple[float, float]]] = [[], []]
        for _ in range(rounds):
            for server, keys, result in zip((first, second), (1, KEYS), results, strict=True):
                log: list[tuple[float, float]] = []
                before = server.processor_seconds()
                asyncio.run(server.load(iter(random.choices(range(keys), k=requests)), log))
                # The ledger's last batch counts too.
                time.sleep(0.6)
                processor = (server.processor_seconds() - before) / requests
                result.append((processor, statistics.median(end - began for began, end in log)))
    for index, name in enumerate(["processor time of a request", "median latency"]):
        alone, among = (statistics.median(round[index] for round in result) * 1e6 for result in results)
        print(f"{name}: {alone:.0f} µs with one tenant, {among:.0f} µs with {TENANTS}: {among / alone:.2f}")


def time_reports(binary: Path, many: Path) -> None:
    for question in ["", "--by model", "--by day", "--by tenant,model", "--by key", "--by day,key --tenant t7"]:
        seconds = []
        for _ in range(3):
            began = time.time()
            report = run(binary, many, f"usage --store sqlite://roundhouse.db --month {MONTH:%Y-%m} --csv {question}")
            seconds.append(time.time() - began)
        counts = [int(line.split(",")[-5]) for line in report.splitlines()[1:]]
        print(f"usage {question}: {statistics.median(seconds):.2f} s for {len(counts)} rows of {sum(counts)} requests")
    began = time.time()
    run(binary, many, f"usage --month {MONTH:%Y-%m}")
    print(f"usage, reading the config of {TENANTS} tenants first: {time.time() - began:.2f} s")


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
    parser.add_argument("--folder", type=Path, help="keep the full store here, for the next run")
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
        one, many = Path(scratch, "one"), options.folder or Path(scratch, "many")
        for folder, tenants, keys, records in [(one, 1, 10, 0), (many, TENANTS, KEYS, RECORDS)]:
            configure(folder, tenants, port, options.tokenizer)
            fill(binary, folder, keys, records)
        compare_requests(binary, one, many, options.requests, options.rounds)
        time_reports(binary, many)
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
