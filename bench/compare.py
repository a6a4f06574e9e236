#!/usr/bin/env python3
"""Roundhouse beside llama.cpp: the same weights, threads and requests, over HTTP.

The two servers take turns, since a shared machine's speed drifts, and each one's best round counts.
"""

import argparse
import math
import os
import platform
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from serving import ROOT, Server, arguments, roundhouse, serving

PEERS = Path(os.environ.get("PEERS", Path.home() / ".cache/roundhouse-peers"))
# Ids that are plain words in the usual vocabularies. One is forced as every output token, because
# random weights would otherwise write broken UTF-8.
WORDS = range(1000, 20000)
FORCED = 260
FILES = ["smol-q8_0", "1b-q8_0", "1b-q4_0", "1b-q4_k_m"]
LONG_CONTEXT = 8000
MEMORY_CONTEXT = 1024
# Real text for the KL divergence: this many tokens from the start of each.
TEXTS = ["LICENSE", "docs/architecture.md", "bench/compare.py"]
TEXT_TOKENS = 512
TOP_TOKENS = 20


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    tokens_in: int
    tokens_out: int

    @property
    def counted(self) -> int:
        return self.tokens_in if self.tokens_out == 1 else self.streams * self.tokens_out


WORKLOADS = [Workload("prefill", 1, 1024, 1), Workload("decode", 1, 2, 64), Workload("streams", 16, 32, 64)]
ROWS = ["start", *(work.name for work in WORKLOADS), "long", "memory", "kl"]


def fresh(tokens: int) -> list[int]:
    """A random prompt, so that nothing is cached."""
    return random.choices(WORDS, k=tokens)


def complete(server: Server, prompt: list[int], tokens_out: int) -> None:
    body = {"prompt": prompt, "max_tokens": tokens_out, "temperature": 0, "ignore_eos": True}
    usage = server.post("/v1/completions", body | {"logit_bias": {str(FORCED): 100}})["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens_out):
        sys.exit(f"asked for {len(prompt)} tokens in and {tokens_out} out, but the usage is {usage}")


def first_token(server: Server) -> None:
    complete(server, fresh(2), 1)


def seconds(server: Server, prompts: list[list[int]], tokens_out: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda prompt: complete(server, prompt, tokens_out), prompts))
    return time.perf_counter() - start


def tokens_a_second(server: Server, work: Workload) -> float:
    return work.counted / seconds(server, [fresh(work.tokens_in) for _ in range(work.streams)], work.tokens_out)


def logprobs(server: Server, prompt: list[int], **more: Any) -> Any:
    body = {"prompt": prompt, "temperature": 0, "logprobs": TOP_TOKENS}
    return server.post("/v1/completions", body | more)["choices"][0]["logprobs"]


def divergences(reference: dict[str, float], *others: dict[str, float]) -> list[float]:
    """KL divergences over the tokens that all list, with the rest of the vocabulary as one more."""
    # Parts of characters are not told apart by their text.
    shared = [text for text in reference if text and "\ufffd" not in text and all(text in other for other in others)]

    def shares(logprobs: dict[str, float]) -> list[float]:
        listed = [math.exp(logprobs[text]) for text in shared]
        return [*listed, max(1 - sum(listed), 1e-6)]

    pairs = (zip(shares(reference), shares(other), strict=True) for other in others)
    return [sum(p * math.log(p / q) - p + q for p, q in pair) for pair in pairs]


@dataclass(frozen=True)
class Comparison:
    model: Path
    gguf: Path
    options: argparse.Namespace

    def roundhouse(self, model: Path, isa: str | None) -> list[str]:
        return roundhouse(self.options, model, *(["--isa", isa] if isa else []))

    def commands(self, slots: int, context: int) -> list[list[str]]:
        ours = [*self.roundhouse(self.model, self.options.isa), "--kv-cache-tokens", str(context)]
        peer = [str(self.options.llama_server), "-m", str(self.gguf), "-t", str(self.options.threads)]
        return [ours, [*peer, "-np", str(slots), "-c", str(context), "--host", "127.0.0.1", "--port", "{port}"]]

    @contextmanager
    def servers(self, slots: int, context: int) -> Iterator[list[Server]]:
        with ExitStack() as stack:
            yield [
                stack.enter_context(serving(command, ready=first_token)) for command in self.commands(slots, context)
            ]

    def row(self, name: str, figures: Sequence[float], digits: int) -> None:
        print(f"| {self.gguf.stem} | {name} | {figures[0]:.{digits}f} | {figures[1]:.{digits}f} ", end="")
        print(f"| {figures[0] / figures[1]:.2f} |", flush=True)

    def best(self, name: str, servers: list[Server], rate: Callable[[Server], float]) -> None:
        rounds = [[rate(server) for server in servers] for _ in range(self.options.rounds)]
        self.row(f"{name}, tokens/s", [max(column) for column in zip(*rounds, strict=True)], 1)

    def start(self) -> None:
        def taken(command: Sequence[str]) -> float:
            start = time.perf_counter()
            with serving(command, ready=first_token):
                return time.perf_counter() - start

        starts = [[taken(command) for command in self.commands(16, 20480)] for _ in range(self.options.rounds)]
        self.row("start to first token, s", [min(column) for column in zip(*starts, strict=True)], 2)

    def speeds(self, workloads: list[Workload]) -> None:
        with self.servers(16, 20480) as servers:
            for work in workloads:
                name = f"{work.streams} streams" if work.streams > 1 else work.name
                self.best(name, servers, partial(tokens_a_second, work=work))

    def long(self) -> None:
        """One prefill each. Decoding then goes on from that prompt, which both have cached."""
        prompt = fresh(LONG_CONTEXT)
        with self.servers(1, LONG_CONTEXT + 192) as servers:
            rates = [LONG_CONTEXT / seconds(server, [prompt], 1) for server in servers]
            self.row(f"prefill of {LONG_CONTEXT}, tokens/s", rates, 1)
            self.best(
                f"decode at {LONG_CONTEXT}", servers, lambda server: 32 / seconds(server, [prompt + fresh(1)], 32)
            )

    def memory(self) -> None:
        """Both have room for one context, and fill it."""
        with self.servers(1, MEMORY_CONTEXT) as servers:
            for server in servers:
                complete(server, fresh(MEMORY_CONTEXT - 16), 8)
            self.row("peak memory, MiB", [server.peak_mib() for server in servers], 0)

    def kl(self) -> None:
        # Neither of these instruction sets rounds activations for float weights.
        exact = self.roundhouse(self.options.float_model, "avx2" if platform.machine() == "x86_64" else None)
        found = []
        with self.servers(1, 2 * TEXT_TOKENS) as (ours, peer), serving(exact) as reference:
            for name in TEXTS:
                ids = peer.post("/tokenize", {"content": (ROOT / name).read_text()})["tokens"][:TEXT_TOKENS]
                scored = [logprobs(each, ids, echo=True, max_tokens=0)["top_logprobs"] for each in (reference, ours)]
                # llama.cpp scores no prompt, so it is asked for each next token. It gives none for part of a character.
                for end in range(1, len(ids)):
                    for entry in (logprobs(peer, ids[:end], max_tokens=1) or {}).get("content", []):
                        theirs = {top["token"]: top["logprob"] for top in entry["top_logprobs"]}
                        found.append(divergences(scored[0][end], scored[1][end], theirs))
        means = [sum(column) / len(found) for column in zip(*found, strict=True)]
        self.row(f"mean KL divergence at {len(found)} positions", means, 5)

    def run(self) -> None:
        # Both start from the page cache.
        for file in [self.gguf, *self.model.glob("*.safetensors")]:
            subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)
        if workloads := [work for work in WORKLOADS if work.name in self.options.rows]:
            self.speeds(workloads)
        for measure in (self.start, self.long, self.memory, self.kl):
            if measure.__name__ in self.options.rows:
                measure()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", help=f"GGUF files, by path or by name in $PEERS/models; default: {FILES}")
    parser.add_argument("--pair", nargs=2, action="append", type=Path, metavar=("FOLDER", "GGUF"), help="one model")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[row for row in ROWS if row not in ("long", "kl")])
    parser.add_argument("--float-model", type=Path, help="the unquantised model, which the row `kl` needs")
    parser.add_argument("--llama-server", type=Path, default=PEERS / "native/bin/llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isa", help="force one of Roundhouse's instruction sets")
    options = parser.parse_args()
    if "kl" in options.rows and not options.float_model:
        parser.error("the row `kl` needs --float-model")
    names = options.files or ([] if options.pair else FILES)
    files = [Path(name) if name.lower().endswith(".gguf") else PEERS / f"models/{name}.gguf" for name in names]
    pairs = [(file, file) for file in files] + (options.pair or [])

    installer = ROOT.parent / "shared/bench/install-peers"
    needed = [options.llama_server, *(path for pair in pairs for path in pair)]
    if names is FILES and installer.exists() and not all(path.exists() for path in needed):
        subprocess.run([installer], check=True)
    needed += [path for path in (options.float_model, options.binary) if path]
    if missing := [str(path) for path in dict.fromkeys(needed) if not path.exists()]:
        sys.exit(f"not found: {', '.join(missing)}; see --help")

    print("| file | measure | Roundhouse | llama.cpp | ratio |\n|---|---|---|---|---|")
    for model, gguf in pairs:
        Comparison(model, gguf, options).run()


if __name__ == "__main__":
    main()
