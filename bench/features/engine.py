"""The native engine's time for each feature, beside llama.cpp's for the same file and request."""

import argparse
import base64
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from compare import PEERS, first_token, fresh
from light import passage
from serving import ROOT, Json, Server, roundhouse, serving

from features import files
from features.report import Row
from features.requests import response_format, tools, turns

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ROUNDS = 2
REPLY_TOKENS = 32
LARGE_VOCABULARY = 250_000
CONTEXT = 8192
# llama.cpp's own defaults filter, and OpenAI's do not.
SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
# A name, a path, how many requests are sent at once, and a function that makes one.
Case = tuple[str, str, int, Callable[[], Json]]


def completion(prompt_tokens: int = 8, **fields: object) -> Json:
    return {"prompt": fresh(prompt_tokens), "max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True, **fields}


def chat(**fields: object) -> Json:
    return {"messages": turns(1, 100), "max_tokens": REPLY_TOKENS, "temperature": 0, **fields}


def plain_cases() -> Iterator[Case]:
    yield "plain decoding", COMPLETIONS, 1, completion
    yield "a prompt of 7,000 tokens", COMPLETIONS, 1, partial(completion, 7000)
    for count in [1, 20]:
        yield f"logprobs, {count} alternatives", COMPLETIONS, 1, partial(completion, logprobs=count)
    for count in [2, 16]:
        yield f"n = {count}, on 500 tokens", COMPLETIONS, 1, partial(completion, 500, n=count, **SAMPLED)
    for count in [5, 150]:
        yield f"a schema of {count} fields", CHAT, 1, partial(chat, **response_format(count))
    for count in [2, 12]:
        yield f"{count} tools, one to be called", CHAT, 1, partial(chat, tools=tools(count), tool_choice="required")


def sampled_cases() -> Iterator[Case]:
    settings: dict[str, Json] = {
        "greedy": {},
        "unfiltered": SAMPLED,
        "top_p": SAMPLED | {"top_p": 0.95},
        "top_k, top_p and penalties": SAMPLED | {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    }
    for name, fields in settings.items():
        for streams in [1, 16]:
            yield f"250,000 tokens, {name}, {streams} at once", COMPLETIONS, streams, partial(completion, 8, **fields)


def milliseconds(server: Server, path: str, bodies: list[Json]) -> float:
    """Replies under a grammar may end early, so each is counted as if it had gone on at its pace."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        first, *_ = pool.map(partial(server.post, path), bodies)
    share = min(first["usage"]["completion_tokens"] / bodies[0]["max_tokens"], 1) if "max_tokens" in bodies[0] else 1
    return float((time.perf_counter() - start) * 1e3 / share)


def run(commands: list[list[str]], cases: list[Case], only: str) -> Iterator[Row]:
    """The second command, if there is one, is the peer's."""
    cases = [case for case in cases if only in case[0]]
    with ExitStack() as stack:
        ready = first_token if len(commands) > 1 else lambda server: server.get("/health")
        servers = [stack.enter_context(serving(command, ready=ready)) for command in commands if cases]
        for name, path, streams, make in cases:
            rounds = ([make() for _ in range(streams)] for _ in range(ROUNDS))
            times = [[milliseconds(server, path, bodies) for server in servers] for bodies in rounds]
            ours, *peer = map(min, zip(*times, strict=True))
            yield Row(name, ours, peer[0] if peer else None)


def picture() -> Json:
    """Bytes after a PNG's end make it another file to a cache."""
    file = (ROOT / "docs/dashboard.png").read_bytes() + passage(20).encode()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()}}
    return chat(
        messages=[{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}], max_tokens=1
    )


def texts(count: int) -> Json:
    return {"input": [passage(500) for _ in range(count)]}


def measure(options: argparse.Namespace) -> list[Row]:
    def both(model: Path, ours: list[str], theirs: list[str]) -> list[list[str]]:
        peer = [str(options.llama_server), "-m", str(model), "-t", str(options.threads), "-np", "16", "--kv-unified"]
        peer += ["-c", str(2 * CONTEXT), "--host", "127.0.0.1", "--port", "{port}", *theirs]
        return [roundhouse(options, model, *ours), peer]

    model = PEERS / "models/smol-q8_0.gguf"
    with tempfile.TemporaryDirectory() as folder:
        large = files.with_vocabulary(model, LARGE_VOCABULARY, Path(folder, "large.gguf"))
        ours, theirs = files.adapter(model, Path(folder))
        adapted: list[Case] = [
            (f"an adapter, {streams} at once", COMPLETIONS, streams, partial(completion, model="tuned"))
            for streams in [1, 16]
        ]
        embeddings: list[Case] = [
            (f"embeddings of {count} texts", "/v1/embeddings", 1, partial(texts, count)) for count in [1, 64]
        ]
        groups: list[tuple[list[list[str]], list[Case]]] = [
            (both(model, [], []), list(plain_cases())),
            (both(large, [], []), list(sampled_cases())),
            (both(model, ["--lora", f"tuned={ours}"], ["--lora", str(theirs)]), adapted),
            ([roundhouse(options, "sentence-transformers/all-MiniLM-L6-v2")], embeddings),
            ([roundhouse(options, "HuggingFaceTB/SmolVLM-256M-Instruct")], [("an image", CHAT, 1, picture)]),
        ]
        return [row for commands, cases in groups for row in run(commands, cases, options.only)]
