#!/usr/bin/env python3
"""What the gateway itself costs, with keys, limits and the ledger on, beside nginx.

It needs nginx, wrk, rustc and ../shared. Name the measurements to run; the default is all.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from serving import ROOT, SMOL, Server, serving

PATH, KEY = "/v1/chat/completions", "bench-key"
WORDS = "the night train leaves a quiet siding after nine and waits for green at every signal".split()
CONFIG = """listen = "127.0.0.1:{port}"
backends.e = {{ url = "http://127.0.0.1:{engine}", model = "m", {backend} }}
models.m = {{ backends = ["e"], price = {{ input = 0.5, output = 1.5 }}, {model} }}
[tenants.a]
keys = ["{key}"]
requests_per_minute = 90_000_000
tokens_per_minute = 4_000_000_000
max_concurrent = 20_000
tokens_per_day = 900_000_000_000
"""
NGINX = """worker_processes 1; daemon off; master_process off; pid {{config}}.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 100000000; client_max_body_size 0; client_body_buffer_size 8m;
  upstream engine {{ server 127.0.0.1:{engine}; keepalive 64; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection ""; }}
  }}
}}"""
# The manual has prose, code and tables, as an agent's prompts do.
CORPUS = "\n".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))


def words(size: int) -> str:
    return " ".join(random.choices(WORDS, k=size // 4))[:size]


def chat(size: int, **fields: object) -> bytes:
    messages = [{"role": "user", "content": words(size)}]
    return json.dumps({"model": "m", "messages": messages, **fields}).encode()


def request(body: bytes) -> bytes:
    head = f"POST {PATH} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def length(head: bytes) -> int:
    found = re.search(rb"(?i)content-length: (\d+)", head)
    return int(found[1]) if found else 0


class Bench(ExitStack):
    def __init__(self, binary: Path, tokenizer: str) -> None:
        super().__init__()
        self.binary, self.tokenizer = binary, tokenizer

    def instant_engine(self, tokens: int = 1) -> Server:
        program = ROOT / "target/instant_engine"
        if not program.exists():
            source = ROOT / "../shared/bench/instant_engine.rs"
            subprocess.run(["rustc", "-O", "--edition", "2021", source, "-o", program], check=True)
        return self.enter_context(serving([str(program), "{port}", str(tokens)]))

    def slow_engine(self, tokens: int, pause: float, slots: int) -> Server:
        settings = f"[{{port}}, {tokens}, {pause}, {slots}]"
        return self.enter_context(serving([sys.executable, __file__, "--engine", settings]))

    def nginx(self, engine: Server) -> Server:
        config = NGINX.format(port="{port}", engine=engine.port)
        return self.enter_context(serving(["nginx", "-e", "stderr", "-c", "{config}"], config))

    def gateway(
        self, engine: Server, backend: str = 'driver = "openai"', model: str = "", more: str = "", top: str = ""
    ) -> Server:
        """`top` goes before the config, and `more` after it."""
        config = top + CONFIG.format(port="{port}", engine=engine.port, backend=backend, model=model, key=KEY) + more
        return self.enter_context(serving([str(self.binary), "serve", "--config", "{config}"], config))

    def token_gateway(self, engine: Server, more: str = "") -> Server:
        return self.gateway(engine, 'driver = "vllm", context = 2_000_000', f'tokenizer = "{self.tokenizer}"', more)


async def run_engine(port: int, tokens: int, pause: float, slots: int) -> None:
    """Streams `tokens` with a `pause` after each, for `slots` requests at a time."""
    room = asyncio.Semaphore(slots)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            body = await reader.readexactly(length(await reader.readuntil(b"\r\n\r\n")))
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")
            if not body:
                return writer.write(b'{"data":[{"id":"m"}]}')
            async with room:
                for _ in range(tokens):
                    writer.write(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
                    await asyncio.sleep(pause)
            writer.write(b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')

    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=4096)).serve_forever()


def passage(size: int) -> str:
    """It spells no control token, and cannot end a string of Lua."""
    start = random.randrange(len(CORPUS) - size)
    return CORPUS[start : start + size].replace("<|", "< ").replace("]==]", "")


def conversation(new_turns: list[int], known_turns: list[int], **fields: object) -> str:
    """A request with turns of these sizes. `flood` puts a fresh number where a new turn has `@NEW@`."""
    texts = [passage(size) for size in known_turns] + [f"@NEW@ {passage(size)}" for size in new_turns]
    messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]
    return json.dumps({"model": "m", "messages": messages, **fields}, ensure_ascii=False)


def flood(server: Server, seconds: int, body: str) -> tuple[int, float]:
    """The requests that wrk completed, and the server's microseconds for each."""
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(f'wrk.method = "POST"; wrk.headers.authorization = "Bearer {KEY}"\n')
        parts = ", ".join(f"[==[{part}]==]" for part in body.split("@NEW@"))
        script.write(f"n = {random.randrange(10**4)}000000; parts = {{ {parts} }}\n")
        script.write("request = function() n = n + 1; return wrk.format(nil, nil, nil, table.concat(parts, n)) end")
        script.flush()
        command = ["wrk", "-t1", "-c32", f"-d{seconds}", "-s", script.name, f"http://127.0.0.1:{server.port}{PATH}"]
        before, said = (
            server.processor_seconds(),
            subprocess.run(command, check=True, capture_output=True, text=True).stdout,
        )
    if "Non-2xx" in said:
        raise SystemExit(said)
    count = int(said.split(" requests in")[0].split()[-1])
    return count, (server.processor_seconds() - before) / count * 1e6


def paced(server: Server, messages: list[bytes], every: float) -> list[float]:
    """Milliseconds for each request, in rising order."""
    times = []
    with closing(socket.create_connection(("127.0.0.1", server.port))) as connection:
        start = time.perf_counter()
        for index, message in enumerate(messages):
            time.sleep(max(0, start + index * every - time.perf_counter()))
            began = time.perf_counter()
            connection.sendall(message)
            reply = connection.recv(65536)
            while len(reply.partition(b"\r\n\r\n")[2]) < length(reply):
                reply += connection.recv(65536)
            times.append((time.perf_counter() - began) * 1e3)
            if not reply.startswith(b"HTTP/1.1 200"):
                raise SystemExit(reply.decode())
    return sorted(times)


def processor(bench: Bench) -> None:
    cases = [
        ("1 KB, one token", 1, conversation([950], [])),
        ("100 KB of new text, 256 streamed tokens", 256, conversation([5000] * 20 + [1000], [], stream=True)),
        ("the same, as 20 known turns and a new one", 256, conversation([1000], [5000] * 20, stream=True)),
    ]
    for case, tokens, body in cases:
        with Bench(bench.binary, bench.tokenizer) as own:
            engine = own.instant_engine(tokens)
            servers = {"nginx": own.nginx(engine), "chat": own.gateway(engine), "tokens": own.token_gateway(engine)}
            rounds = [{name: flood(server, 2, body)[1] for name, server in servers.items()} for _ in range(3)]
        best = {name: min(one[name] for one in rounds) for name in servers}
        print(
            f"{case}: "
            + ", ".join(f"{name} {each:.1f} µs ({each / best['nginx']:.1f}×)" for name, each in best.items())
        )


def latency(bench: Bench) -> None:
    engine, messages = bench.instant_engine(), [request(chat(960)) for _ in range(8500)]
    servers = {"direct": engine, "nginx": bench.nginx(engine), "chat": bench.gateway(engine)}
    for name, server in {**servers, "tokens": bench.token_gateway(engine)}.items():
        paced(server, messages[:500], 0.001)
        times = paced(server, messages[500:], 0.001)
        print(f"{name}: p50 {times[4000]:.3f} ms, p99 {times[7920]:.3f} ms, peak {server.peak_mib():.0f} MiB")


def memory(bench: Bench) -> None:
    server, total = bench.gateway(bench.instant_engine()), 0
    while total < 1_000_000:
        total += flood(server, 8, conversation([950], []))[0]
        print(f"{total} requests: {server.mib():.0f} MiB, peak {server.peak_mib():.0f}")


async def events(server: Server, **fields: object) -> AsyncIterator[None]:
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    with closing(writer):
        writer.write(request(chat(960, stream=True, **fields)))
        if b" 200 " not in await reader.readline():
            raise SystemExit(await reader.read(1000))
        while await reader.readuntil(b'"content":"a"'):
            yield


def streams(bench: Bench) -> None:
    async def hold(server: Server, count: int) -> None:
        before, held = server.mib(), []
        for _ in range(count // 100):
            opened = [events(server) for _ in range(100)]
            await asyncio.gather(*map(anext, opened))
            held += opened
        await asyncio.gather(*map(anext, held))
        print(f"{count} streams: {(server.mib() - before) * 1024 / count:.1f} KiB each")

    # The gateway needs two descriptors for each.
    count = min(10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2 - 100)
    asyncio.run(hold(bench.gateway(bench.slow_engine(1000, 5, 20_000)), count))


def prompts(bench: Bench) -> None:
    async def longest_gap(server: Server, work: asyncio.Future[list[float]]) -> float:
        last, longest = 0.0, 0.0
        async for _ in events(server, model="slow"):
            longest, last = max(longest, time.perf_counter() - last) if last else 0, time.perf_counter()
            if work.done():
                break
        return longest * 1e3

    async def measure(server: Server) -> None:
        for size in [100_000, 1_000_000]:
            messages = [request(chat(size)) for _ in range(5)]
            work = asyncio.ensure_future(asyncio.to_thread(paced, server, messages, 0.2))
            gap = await longest_gap(server, work)
            print(
                f"{size} bytes: {work.result()[2]:.1f} ms; a stream of a token each 10 ms waited {gap:.1f} ms at most"
            )

    slow = bench.slow_engine(100_000, 0.01, 9)
    other = (
        f'[backends.slow]\ndriver = "openai"\nurl = "http://127.0.0.1:{slow.port}"\n[models.slow]\nbackends = ["slow"]'
    )
    asyncio.run(measure(bench.token_gateway(bench.instant_engine(), other)))


def overload(bench: Bench) -> None:
    async def ask(server: Server, message: bytes) -> tuple[bool, float, float]:
        began = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        with closing(writer):
            writer.write(message)
            status = (await reader.readline()).split()[1]
        if status not in (b"200", b"429"):
            raise SystemExit(f"a reply of {status!r}")
        return status == b"200", began, time.perf_counter()

    async def offer(server: Server, rate: int) -> None:
        start, message, asked = time.perf_counter(), request(chat(960)), []
        for index in range(rate * 8):
            await asyncio.sleep(start + index / rate - time.perf_counter())
            asked.append(asyncio.create_task(ask(server, message)))
        replies = await asyncio.gather(*asked)
        served = sum(is_served and start + 2 < ended <= start + 8 for is_served, _, ended in replies) / 6
        refusals = sorted((ended - began) * 1e3 for is_served, began, ended in replies if not is_served)
        refused = (
            f"{len(refusals)} refused, p99 {refusals[len(refusals) * 99 // 100]:.1f} ms" if refusals else "none refused"
        )
        print(f"{rate} a second: {served:.1f} served a second, {refused}, peak {server.peak_mib():.0f} MiB")

    server = bench.gateway(bench.slow_engine(1, 0.1, 10), 'driver = "openai", max_concurrent = 10')
    for rate in [100, 1000]:
        asyncio.run(offer(server, rate))


def main() -> None:
    measurements = {measure.__name__: measure for measure in [processor, latency, memory, streams, prompts, overload]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(measurements))
    parser.add_argument("--binary", type=Path, default=ROOT / "target/dist/roundhouse")
    parser.add_argument("--tokenizer", default=SMOL)
    parser.add_argument("--engine", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if arguments.engine:
        return asyncio.run(run_engine(*arguments.engine))
    if unknown := set(arguments.names) - set(measurements):
        parser.error(f"there is no measurement {', '.join(unknown)}")
    for name in arguments.names or measurements:
        print(f"== {name}", flush=True)
        with Bench(arguments.binary.resolve(), arguments.tokenizer) as bench:
            measurements[name](bench)


if __name__ == "__main__":
    main()
