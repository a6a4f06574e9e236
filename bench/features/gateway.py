"""The gateway's processor time for each feature and API, beside that of nginx relaying the same request."""

import base64
import json
import os
import random
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from light import KEY, Bench, passage
from serving import SMOL, Json, Server

from features.report import Row
from features.requests import agent_turns, response_format, tools, turns
from features.stand_in import stand_in

CHAT = "/v1/chat/completions"
SECONDS = 0.3
ADMIN_KEY = "an-admin-key-for-this-measurement-alone"


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: Json
    levels: tuple[str, ...] = ("chat", "tokens")


def api_cases(size: str, messages: list[Json], tokens: int) -> Iterator[Case]:
    text = "\n".join(message["content"] for message in messages)
    streamed = {"max_tokens": tokens, "stream": True}
    yield Case(f"chat, {size}", CHAT, {"messages": messages} | streamed)
    yield Case(f"chat, not streamed, {size}", CHAT, {"messages": messages, "max_tokens": tokens})
    yield Case(f"completions, {size}", "/v1/completions", {"prompt": text} | streamed, ("tokens",))
    yield Case(f"Messages, {size}", "/v1/messages", {"messages": messages} | streamed)
    yield Case(f"Responses, {size}", "/v1/responses", {"input": messages, "max_output_tokens": tokens, "stream": True})
    yield Case(f"Ollama, {size}", "/api/chat", {"messages": messages, "options": {"num_predict": tokens}})
    generate = {"inputs": text, "parameters": {"max_new_tokens": tokens}}
    yield Case(f"TGI, {size}", "/generate_stream", generate, ("tokens",))
    yield Case(f"/tokenize, {size}", "/tokenize", {"prompt": text}, ("tokens",))
    ids = random.choices(range(1000, 20000), k=len(text) // 4)
    yield Case(f"/detokenize, {size}", "/detokenize", {"tokens": ids}, ("tokens",))
    yield Case(f"a prompt of ids, {size}", "/v1/completions", {"prompt": ids} | streamed, ("tokens",))


def feature_cases(size: str, scale: int, tokens: int) -> Iterator[Case]:
    chat = {"messages": turns(1, 1000), "max_tokens": tokens, "stream": True}
    agent = chat | {"messages": agent_turns(scale)}
    yield Case(f"tools, {size}", CHAT, agent | {"tools": tools(2 * scale)})
    yield Case(f"strict tools, {size}", CHAT, agent | {"tools": tools(2 * scale, strict=True)})
    yield Case(f"a schema, {size}", CHAT, chat | response_format(5 * scale))
    yield Case(f"logprobs, {size}", CHAT, chat | {"logprobs": True, "top_logprobs": min(scale, 20)})
    yield Case(f"n, {size}", CHAT, chat | {"n": min(2 * scale, 8)})
    url = "data:image/png;base64," + base64.b64encode(random.randbytes(50_000 * scale)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    yield Case(f"an image, {size}", CHAT, chat | {"messages": [{"role": "user", "content": content}]}, ("chat",))
    texts = [passage(500) for _ in range(tokens)]
    for form in ["float", "base64"]:
        yield Case(
            f"embeddings as {form}, {size}", "/v1/embeddings", {"input": texts, "encoding_format": form}, ("chat",)
        )


def cases() -> Iterator[Case]:
    yield from api_cases("small", turns(1, 1000), 1)
    yield from api_cases("large", turns(21, 5000), 256)
    yield from feature_cases("small", 1, 1)
    yield from feature_cases("large", 30, 256)


def send(connection: HTTPConnection, path: str, body: bytes | None, key: str = KEY) -> None:
    connection.request("POST" if body else "GET", path, body, {"authorization": f"Bearer {key}"})
    response = connection.getresponse()
    reply = response.read()
    if response.status != 200 or b'"error":{' in reply:
        raise SystemExit(f"{path} was answered with {response.status}: {reply[-400:]!r}")


def processor_ms(server: Server, case: Case) -> float:
    body = json.dumps({"model": "m"} | case.body).encode()
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        send(connection, case.path, body)
        before, end, count = server.processor_seconds(), time.monotonic() + SECONDS, 0
        while time.monotonic() < end:
            send(connection, case.path, body)
            count += 1
    return (server.processor_seconds() - before) / count * 1e3


def report_ms(server: Server) -> float:
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        start = time.perf_counter()
        send(connection, "/admin/usage?by=tenant,model", None, ADMIN_KEY)
        return (time.perf_counter() - start) * 1e3


def store_rows(bench: Bench, engine: Server, nginx: Server) -> Iterator[Row]:
    """`.ci/stores` starts these servers, and names them."""
    if not {"TEST_REDIS", "TEST_POSTGRES"} <= os.environ.keys():
        print("Redis and PostgreSQL are left out; run this under .ci/stores to have them.")
        return
    stores = f'limits = "${{TEST_REDIS}}"\nstore = "${{TEST_POSTGRES}}/postgres"\nadmin_key = "{ADMIN_KEY}"\n'
    server = bench.gateway(engine, top=stores)
    for case in cases():
        if case.name in ["chat, small", "chat, large"]:
            yield Row(f"{case.name}, with Redis and PostgreSQL", processor_ms(server, case), processor_ms(nginx, case))
    yield Row(
        "a usage report on that traffic, from PostgreSQL (elapsed)", min(report_ms(server) for _ in range(3)), None
    )


def measure(binary: Path, only: str) -> list[Row]:
    with Bench(binary, SMOL) as bench, stand_in() as engine:
        nginx = bench.nginx(engine)
        servers = {"chat": bench.gateway(engine), "tokens": bench.token_gateway(engine)}
        rows = []
        for case in cases():
            if only in case.name:
                peer = processor_ms(nginx, case)
                rows += [Row(f"{case.name}, {at} level", processor_ms(servers[at], case), peer) for at in case.levels]
        return rows if only else rows + list(store_rows(bench, engine, nginx))
