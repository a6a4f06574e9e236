#!/usr/bin/env python3
"""Measures what one tenant can do to another, and get for nothing, when no limit has been set.

  capacity  A floods an engine that does not tell its slots. Throughput beside the best fixed limit, and B's wait.
  abuse     A sends costly schemas, uploads, long conversations, floods and hang-ups. Memory, and B's first token.
  hangups   A leaves at random moments. The engine's tokens beside the ledger's, and beside the budget.
  native    A has the native engine read 16 long prompts. B's first token, and what B costs A.

The first three run against a stand-in engine in this process.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import multiprocessing
import random
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from serving import SMOL, Json, Server, arguments, serving

TENANTS = 'admin_key = "admin"\nstore = "memory"\nlisten = "127.0.0.1:{port}"\ntenants.b.keys = ["b"]\n'
HELLO = {"messages": [{"role": "user", "content": "Say hello."}]}


@dataclass
class Engine:
    """Speaks OpenAI's API and vLLM's token ids. It serves `slots` requests at once, and queues the rest in order."""

    slots: int
    chunks: int
    chunk_seconds: float
    chunk_tokens: int = 1
    tokens: int = 0
    finished: int = 0
    free: asyncio.Semaphore = field(init=False)

    def __post_init__(self) -> None:
        self.free = asyncio.Semaphore(self.slots)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        server = await asyncio.start_server(self.answer, "127.0.0.1", 0, backlog=4096)
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        server.close()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            length = int(head.partition("content-length: ")[2].partition("\r")[0] or 0)
            body = await reader.readexactly(length)
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")
            if head.startswith("get"):
                writer.write(json.dumps({"data": [{"id": "m", "max_model_len": 8192}]}).encode())
                return
            async with self.free:
                if not reader.at_eof():
                    await self.generate(json.loads(body), reader, writer)

    async def generate(self, job: Json, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def send(event: Json) -> None:
            writer.write(f"data: {json.dumps(event)}\n\n".encode())

        prompt = job.get("prompt") or "".join(message["content"] for message in job["messages"])
        prompt_tokens = len(prompt) if isinstance(prompt, list) else len(prompt) // 4 + 5
        self.tokens += prompt_tokens
        left = total = min(self.chunks * self.chunk_tokens, job.get("max_tokens") or 1 << 30)
        while left:
            await asyncio.sleep(self.chunk_seconds)
            if reader.at_eof():
                return
            count = min(self.chunk_tokens, left)
            self.tokens += count
            left -= count
            text = " train" * count
            send({"choices": [{"text": text, "delta": {"content": text}, "token_ids": [4413] * count}]})
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": total}
        send({"choices": [{"text": "", "delta": {}, "token_ids": [], "finish_reason": "length"}], "usage": usage})
        writer.write(b"data: [DONE]\n\n")
        self.finished += 1


async def ask(server: Server, key: str, body: Json | bytes, path: str = "chat/completions") -> float:
    """Returns the seconds until the first token, or infinity for a refusal."""
    data = body if isinstance(body, bytes) else json.dumps({"model": "m", "stream": True, **body}).encode()
    start = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    with contextlib.closing(writer):
        head = f"POST /v1/{path} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\nconnection: close\r\n"
        writer.write(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
        if b" 200 " not in await reader.readline():
            return float("inf")
        while b"data:" not in await reader.readline() and not reader.at_eof():
            pass
        first = time.monotonic() - start
        await reader.read()
        return first


async def leave_after(seconds: float, request: Awaitable[object]) -> None:
    with contextlib.suppress(TimeoutError, OSError):
        await asyncio.wait_for(request, seconds)


@contextlib.contextmanager
def repeating(*work: tuple[int, Callable[[], Awaitable[object]]]) -> Iterator[None]:
    """Runs each kind of work again and again, so many times at once."""

    async def forever(once: Callable[[], Awaitable[object]]) -> None:
        while True:
            if await once() == float("inf"):
                await asyncio.sleep(0.1)

    tasks = [asyncio.create_task(forever(once)) for callers, once in work for _ in range(callers)]
    yield
    for task in tasks:
        task.cancel()


@contextlib.asynccontextmanager
async def gateway(options: argparse.Namespace, backend: str, model: str = "", a: str = "") -> AsyncIterator[Server]:
    config = f'{TENANTS}[tenants.a]\nkeys = ["a"]\n{a}\n[backends.e]\n{backend}\n[models.m]\nbackends = ["e"]\n{model}'
    with contextlib.ExitStack() as stack:
        command = [str(options.binary), "serve", "--config", "{config}"]
        yield await asyncio.to_thread(stack.enter_context, serving(command, config))


async def waits_of_b(server: Server, seconds: float, body: Json = HELLO) -> list[float]:
    waits, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        await asyncio.sleep(random.uniform(0, 0.1))
        waits.append(await ask(server, "b", body))
    return sorted(waits)


async def flood(options: argparse.Namespace, backend: str, callers: int, body: Json) -> str:
    async with gateway(options, backend) as server:
        done = 0

        async def count() -> float:
            nonlocal done
            first = await ask(server, "a", body)
            done += first < float("inf")
            return first

        with repeating((callers, count)):
            await asyncio.sleep(4)
            before, start = done, time.monotonic()
            waits = await waits_of_b(server, options.seconds, body)
            rate = (done - before + len(waits)) / (time.monotonic() - start)
    return f"{rate:.1f} requests/s; B waits {waits[len(waits) // 2]:.2f} s, at most {waits[-1]:.2f}"


async def capacity(options: argparse.Namespace) -> None:
    for slots, callers, chunks in [(4, 100, 4), (256, 500, 10)]:
        for limit in ["", f"max_concurrent = {slots}"]:
            async with Engine(slots, chunks, 0.1).listening() as url:
                outcome = await flood(options, f'driver = "openai"\nurl = "{url}"\n{limit}', callers, HELLO)
            print(f"{slots} slots, {limit or 'no limit'}: {outcome}")
    for limit in ["", "max_concurrent = 4"] if options.engine else []:
        backend = f'driver = "openai"\nurl = "{options.engine}"\n{limit}'
        print(f"real engine, {limit or 'no limit'}: {await flood(options, backend, 60, HELLO | {'max_tokens': 16})}")


async def do_its_worst(server: Server, seconds: float) -> None:
    def encoded(body: Json) -> bytes:
        return json.dumps({"model": "m", **body}).encode()

    def schema(patterns: int) -> bytes:
        properties = {f"p{index}": {"pattern": rf"^\p{{L}}{{1,100}}x{index}$"} for index in range(patterns)}
        wrapped = {"name": "s", "schema": {"properties": properties}}
        return encoded(HELLO | {"response_format": {"type": "json_schema", "json_schema": wrapped}})

    async def upload() -> None:
        _, writer = await asyncio.open_connection("127.0.0.1", server.port)
        with contextlib.closing(writer):
            writer.write(b"POST /v1/completions HTTP/1.1\r\nx-api-key: a\r\ncontent-length: 16777216\r\n\r\n")
            for _ in range(255):
                writer.write(b" " * 65536)
                await writer.drain()
            await asyncio.sleep(3600)

    turns = [{"role": role, "content": "a"} for role in ["user", "assistant"]]
    bodies = [schema(2000), schema(30), encoded({"messages": turns * 3000 + turns[:1]})]
    costly = (24, lambda: leave_after(random.uniform(0, 2), ask(server, "a", random.choice(bodies))))
    with repeating(costly, (160, lambda: leave_after(5, upload())), (100, lambda: ask(server, "a", HELLO))):
        await asyncio.sleep(seconds)


def abuser(server: Server, seconds: float) -> None:
    """Runs in a process of its own, so that the measurement does not wait for it."""
    logging.getLogger("asyncio").disabled = True
    asyncio.run(do_its_worst(server, seconds))


async def abuse(options: argparse.Namespace) -> None:
    async with (
        Engine(4, 2, 0.05).listening() as url,
        gateway(options, f'driver = "vllm"\nurl = "{url}"', f'tokenizer = "{options.model}"') as server,
    ):
        idle = await waits_of_b(server, options.seconds)
        process = multiprocessing.get_context("spawn").Process(target=abuser, args=(server, 4 * options.seconds))
        process.start()
        await asyncio.sleep(2)
        busy = await waits_of_b(server, 4 * options.seconds - 2)
        await asyncio.to_thread(process.join)
        for name, waits in [("idle", idle), ("under abuse", busy)]:
            median, p99 = waits[len(waits) // 2], waits[len(waits) * 99 // 100]
            print(f"B's first token {name}: median {median:.3f} s, p99 {p99:.3f} s, of {len(waits)}")
        print(f"a slot takes 0.1 s; the gateway's peak is {server.peak_mib():.0f} MiB")


async def hangups(options: argparse.Namespace) -> None:
    budget = 100_000
    text = "The night train to the coast is late again. " * 20
    tokenizer = f'tokenizer = "{options.model}"'
    for level, model, chunk_tokens in [("tokens", tokenizer, 1), ("text", tokenizer, 1), ("chat", "", 16)]:
        engine = Engine(16, 10, 0.02, chunk_tokens)
        async with (
            engine.listening() as url,
            gateway(
                options, f'driver = "vllm"\nurl = "{url}"', f'{model}\nlevel = "{level}"', f"tokens_per_day = {budget}"
            ) as server,
        ):
            body = {"messages": [{"role": "user", "content": text}]}
            with repeating((32, lambda: leave_after(random.uniform(0, 0.6), ask(server, "a", body)))):  # noqa: B023
                await asyncio.sleep(8)
            await asyncio.sleep(1.5)
            report = urllib.request.Request(server.url + "/admin/usage", headers={"x-api-key": "admin"})
            row = json.load(await asyncio.to_thread(urllib.request.urlopen, report))["data"][0]
        ledger = row["prompt_tokens"] + row["output_tokens"]
        print(f"{level} level: the engine took {engine.tokens} tokens, the ledger has {ledger}, the budget is {budget}")


async def native(options: argparse.Namespace) -> None:
    async def read_prompts(server: Server) -> float:
        start = time.monotonic()
        prompts = [[random.randrange(100, 9000) for _ in range(1000)] for _ in range(16)]
        await asyncio.gather(*(ask(server, "a", {"prompt": ids, "max_tokens": 1}, "completions") for ids in prompts))
        return time.monotonic() - start

    backend = f'driver = "native"\nmodel = "{options.model}"\ndevice = "cpu"\nthreads = {options.threads}'
    async with gateway(options, backend) as server:
        await ask(server, "b", HELLO | {"max_tokens": 16})
        alone = await read_prompts(server)
        reading = asyncio.create_task(read_prompts(server))
        await asyncio.sleep(alone / 10)
        first = await ask(server, "b", {"prompt": "Three short words", "max_tokens": 4}, "completions")
        print(f"A's prompts take {alone:.2f} s alone and {await reading:.2f} s beside B, which waits {first:.2f} s")


def main() -> None:
    scenarios = {scenario.__name__: scenario for scenario in [capacity, abuse, hangups, native]}
    parser = arguments(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("scenarios", nargs="*", default=list(scenarios), metavar="SCENARIO")
    parser.add_argument("--seconds", type=float, default=10, help="the length of one measurement")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--engine", metavar="URL", help="a real engine with four slots, to flood too")
    options = parser.parse_args()
    # It would report each connection that is dropped on purpose.
    logging.getLogger("asyncio").disabled = True
    for name in options.scenarios:
        if name not in scenarios:
            parser.error(f"there is no scenario `{name}`; choose from {', '.join(scenarios)}")
        asyncio.run(scenarios[name](options))


if __name__ == "__main__":
    main()
