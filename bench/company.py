#!/usr/bin/env python3
"""Times reports, stories, the dashboard's pages and requests on a full store.

The store has 10,000 tenants, 100,000 keys, and 10 million records in this month. A tenth of those name one of
100,000 end users. It needs `pip install blake3`, 3 GB of disk for SQLite or 5 GB for PostgreSQL, and for the pages
`pip install playwright` and Chromium. Filling takes minutes, and a store that is full is not filled again.
"""

import argparse
import asyncio
import json
import random
import shutil
import sqlite3
import statistics
import subprocess
import threading
import time
import tomllib
from calendar import monthrange
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from blake3 import blake3  # type: ignore[import-not-found, unused-ignore]
from teams import KEYS, LIMITS, MODELS, ROOT, TENANTS, Server, configure, engine, request_cost, run, secret, serve

RECORDS = 10_000_000
DAY_MS = 86_400_000
MONTH = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
START = int(MONTH.timestamp() * 1000)
LENGTH = monthrange(MONTH.year, MONTH.month)[1] * DAY_MS
SUMS = "sum(requests), sum(prompt_tokens), 0, sum(output_tokens), sum(cost), 0, sum(backend_cost)"
REPORTS = [
    "by=tenant",
    "by=model",
    "by=backend",
    "by=day",
    "by=label:centre",
    "by=tenant,model,backend",
    "by=key",
    "by=owner",
    "by=end_user",
    "by=backend,end_user",
    "by=day,key,end_user&tenant=t7",
]
PAGES = {
    "overview": "#backend-list tbody tr",
    "tenants": "#tenant-list tbody tr",
    "keys": "#key-list tbody tr",
    "usage": "#usage-list tbody tr",
    "requests": "#record-list tbody tr",
    "audit": "#audit-list tbody tr",
}


def fill_script(is_postgres: bool) -> str:
    """Ten keys to a tenant, and the records spread evenly over the keys and the days."""

    def hexadecimal(number: str, digits: int) -> str:
        return f"lpad(to_hex({number}), {digits}, '0')" if is_postgres else f"printf('%0{digits}x', {number})"

    def numbers(count: int) -> str:
        if is_postgres:
            return f"generate_series(0::bigint, {count - 1}) AS i"
        return f"(WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {count}) SELECT i FROM n)"

    limits = json.dumps(tomllib.loads(LIMITS))[:-1]
    keys = ",".join(
        f"('key_{k:016x}', '{blake3(secret(k).encode()).hexdigest()}', 't{k // 10}', '', {k}, 'p{k // 2}', {k + 1})"
        for k in range(KEYS)
    )
    began = f"{START} + i * {LENGTH} / {RECORDS}"
    of_records = SUMS.replace("sum(requests)", "count(*)")
    script = f"""
        INSERT INTO roundhouse_keys (id, digest, tenant, name, created, owner, revision) VALUES {keys};
        INSERT INTO roundhouse_tenants
            SELECT 't' || i, '{limits}, "labels": {{"centre": "c' || (i % 100) || '"}}}}', NULL, {KEYS + 1} + i
            FROM {numbers(TENANTS)};
        INSERT INTO roundhouse_audit
            SELECT {START} + i, 'l', 'admin_key', 'create_tenant', 't' || i, 't' || i, 'done', NULL, NULL, NULL
            FROM {numbers(TENANTS)};
        UPDATE roundhouse_schema SET key_revision = {KEYS + TENANTS};
        INSERT INTO roundhouse_records
            SELECT {began}, {hexadecimal(began, 12)} || {hexadecimal("i", 20)}, 't' || (i % {KEYS} / 10),
                'key_' || {hexadecimal(f"i % {KEYS}", 16)},
                CASE WHEN i % 10 = 0 THEN 'u' || (i % {KEYS} + i / {KEYS} % 10) END,
                'm' || (i % {KEYS} % {MODELS}), 'e', 200, 0, 50, 175000, 20, 500, 'done', 50000, 200, NULL,
                CASE WHEN i % 100 = 0 THEN 'theirs-' || i END, 0, 1, 'replica/1', NULL
            FROM {numbers(RECORDS)};
        INSERT INTO roundhouse_sums
            SELECT 0, time / {DAY_MS}, tenant, '', key, model, backend, {of_records}
            FROM roundhouse_records GROUP BY 2, 3, 5, 6, 7 ORDER BY 2, 3, 5, 6, 7;
        INSERT INTO roundhouse_sums
            SELECT 4, time / {DAY_MS}, tenant, end_user, key, model, backend, {of_records}
            FROM roundhouse_records WHERE end_user IS NOT NULL GROUP BY 2, 3, 4, 5, 6, 7 ORDER BY 2, 3, 4, 5, 6, 7;"""
    month = START // DAY_MS
    for grain, source, day, place in [
        (1, 0, "day", "tenant, end_user, substr(key, 1, 0)"),
        (2, 0, f"0 * day + {month}", "tenant, end_user, key"),
        (3, 2, "day", "tenant, end_user, substr(key, 1, 0)"),
        (5, 4, f"0 * day + {month}", "tenant, end_user, key"),
        (6, 1, "day", "substr(tenant, 1, 0), end_user, key"),
    ]:
        script += f"""
            INSERT INTO roundhouse_sums SELECT {grain}, {day}, {place}, model, backend, {SUMS}
            FROM roundhouse_sums WHERE grain = {source} GROUP BY 2, 3, 4, 5, 6, 7 ORDER BY 2, 3, 4, 5, 6, 7;"""
    return script


def fill(binary: Path, folder: Path, postgres: str | None) -> None:
    if json.loads(run(binary, folder, "keys list --tenant t0 --json"))["data"]:
        return
    if postgres:
        script = f"SET work_mem = '1GB'; BEGIN; {fill_script(True)} COMMIT; VACUUM ANALYZE;"
        subprocess.run(["psql", postgres, "-qv", "ON_ERROR_STOP=1"], input=script, text=True, check=True)
        return
    with closing(sqlite3.connect(folder / "roundhouse.db")) as store:
        settings = "PRAGMA journal_mode = off; PRAGMA synchronous = off; PRAGMA cache_size = -2000000;"
        store.executescript(f"{settings} BEGIN; {fill_script(False)} COMMIT;")


def get(server: Server, path: str) -> bytes:
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", f"/admin/{path}", headers={"x-api-key": "admin"})
        response = connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise SystemExit(f"{path}: {body.decode()}")
        return body


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def time_reports(server: Server) -> None:
    for query in REPORTS:
        rows = json.loads(get(server, f"usage?{query}"))["data"]
        took = statistics.median(seconds(partial(get, server, f"usage?{query}")) for _ in range(3))
        print(f"usage?{query}: {took:.3f} s for {len(rows)} rows of {sum(row['requests'] for row in rows)} requests")


def time_stories(server: Server) -> None:
    numbers = random.sample(range(0, RECORDS, 100), 100)
    ours = [f"{START + i * LENGTH // RECORDS:012x}{i:020x}" for i in numbers]
    for name, ids in ("our id", ours), ("the caller's id", [f"theirs-{i}" for i in numbers]):
        took = [seconds(partial(get, server, f"requests/{id}")) * 1000 for id in ids]
        print(f"a story by {name}: median {statistics.median(took):.1f} ms, slowest of 100 {max(took):.1f} ms")


def time_pages(server: Server) -> None:
    """From opening the address in a new tab until the page's table has rows."""
    from playwright.sync_api import sync_playwright  # type: ignore[import-not-found, unused-ignore]

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for name, rows in PAGES.items():
            took = []
            for _ in range(3):
                page = browser.new_page()
                page.add_init_script("sessionStorage.setItem('roundhouse-admin-key', 'admin')")
                page.goto(f"http://127.0.0.1:{server.port}/ui#{name}", wait_until="commit")
                shown = f"() => document.querySelector('{rows}') && performance.now()"
                took.append(page.wait_for_function(shown).json_value() / 1000)
                page.close()
            print(f"the page {name}: {statistics.median(took):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the config, and for SQLite's file")
    parser.add_argument("--postgres", metavar="URL", help="an empty database to use instead")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/dist/roundhouse")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=20_000, help="for the cost of one; 0 leaves that out")
    parser.add_argument("--no-pages", action="store_true")
    options = parser.parse_args()
    binary = options.binary.resolve()
    loop = asyncio.new_event_loop()
    port = loop.run_until_complete(asyncio.start_server(engine, "127.0.0.1", 0)).sockets[0].getsockname()[1]
    threading.Thread(target=loop.run_forever, daemon=True).start()

    store = options.postgres or "sqlite://roundhouse.db"
    configure(options.folder, 0, port, options.tokenizer, f'admin_key = "admin"\nstore = "{store}"')
    fill(binary, options.folder, options.postgres)
    with serve(binary, options.folder) as server:
        time_reports(server)
        time_stories(server)
        if not options.no_pages:
            time_pages(server)
        if options.requests:
            asyncio.run(server.load(iter(range(0, KEYS, 10)), []))
            processor, latency = request_cost(server, KEYS, options.requests)
            print(f"a request: {processor * 1e6:.0f} µs of processor time, median latency {latency * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
