#!/usr/bin/env python3
"""Ordinary chats with a draft model and without one, alone and 16 at once, optionally beside llama.cpp.

The servers take turns. No server gets a question twice, since it would guess the reply from the earlier one.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from caches import settle
from serving import Json, Server, arguments, roundhouse, serving
from speculation import guesses

GREEDY = [
    "Why does bread go stale faster in the fridge?",
    "Write a short email that asks my landlord to mend the heating.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What should I see on a weekend in Lisbon?",
    "How does a bill become law in the United States?",
    "My bicycle chain keeps slipping. What should I check?",
    "Compare renting a flat with buying one.",
    "Write a poem about the first snow of the year.",
]
SAMPLED = [
    "How do noise-cancelling headphones work?",
    "Plan a birthday party for a six-year-old.",
    "Write a shell script that backs up a folder, and explain it.",
    "What was the Hanseatic League?",
    "How do I train for my first half marathon?",
    "Write a cover letter for a job in a bookshop.",
    "Explain inflation to a teenager.",
    "Tell me a story about a fox who keeps bees.",
]
STREAMS = 16
STREAM_TOKENS = 32


def chat(server: Server, settings: Json, question: str) -> str:
    body = {"messages": [{"role": "user", "content": question}], "ignore_eos": True, "seed": 1, **settings}
    return str(server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"])


def time_turns(servers: list[Server], turns: list[list[str]], temperature: float, tokens: int) -> list[list[float]]:
    """Each server's seconds for each turn, whose questions are asked at once. The first two must reply alike."""
    seconds: dict[Server, list[float]] = {server: [] for server in servers}
    for number, questions in enumerate(turns):
        replies = {}
        for server in reversed(servers) if number % 2 else servers:
            ask = partial(chat, server, {"temperature": temperature, "max_tokens": tokens})
            start = time.perf_counter()
            with ThreadPoolExecutor(len(questions)) as pool:
                replies[server] = list(pool.map(ask, questions))
            seconds[server].append(time.perf_counter() - start)
        if replies[servers[0]] != replies[servers[1]]:
            sys.exit(f"the draft has changed a reply: {replies}")
    return list(seconds.values())


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("model")
    parser.add_argument("draft", nargs="?", help="without one, the model's own head drafts")
    parser.add_argument("--llama-server", type=Path, help="the model and the draft must then be GGUF files")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--speculate", default="16")
    parser.add_argument("--rows", nargs="+", default=["greedy", "sampled", "missing", "streams"])
    options = parser.parse_args()
    draft = ["--draft", options.draft] if options.draft else []
    commands = {
        "plain": roundhouse(options, options.model),
        "drafting": roundhouse(options, options.model, *draft, "--speculate", options.speculate),
    }
    if options.llama_server:
        peer = [str(options.llama_server), "-m", options.model, "-t", str(options.threads), "-c", "2048", "-np", "1"]
        peer += ["--host", "127.0.0.1", "--port", "{port}"]
        commands |= {
            "llama.cpp": peer,
            "llama.cpp, drafting": [*peer, "-md", options.draft, "--spec-type", "draft-simple"],
        }
    alone = [[question] for question in GREEDY + SAMPLED]
    crowds = [[f"{turn}{stream}. {alone[stream][0]}" for stream in range(STREAMS)] for turn in "ABCDEFGH"]
    rows = {
        "greedy": ("one stream, greedy", alone[: len(GREEDY)], 0.0, options.tokens),
        "sampled": ("one stream, at temperature 0.7", alone[len(GREEDY) :], 0.7, options.tokens),
        "missing": ("one stream, at temperature 2, where guesses miss", alone[::2], 2.0, options.tokens),
        "streams": (f"{STREAMS} streams", crowds, 0.0, STREAM_TOKENS),
    }
    columns = ["tokens a second", "ratio", "that of the median turn", "guesses right", *commands]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(command)) for command in commands.values()]
        for server in servers:
            settle(server)
            chat(server, {"max_tokens": 8}, "Hello")
        for row in options.rows:
            name, turns, temperature, tokens = rows[row]
            before = guesses(servers[1])
            seconds = time_turns(servers if row == "greedy" else servers[:2], turns, temperature, tokens)
            measured = [sum(map(len, turns)) * tokens / sum(taken) for taken in seconds]
            median = statistics.median(plain / drafting for plain, drafting in zip(*seconds[:2], strict=True))
            ratios = f"{measured[1] / measured[0]:.3f} | {median:.3f}"
            right, made = (now - then for now, then in zip(guesses(servers[1]), before, strict=True))
            cells = " | ".join(f"{speed:.1f}" for speed in measured)
            print(f"| {name} | {ratios} | {right} of {made} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
