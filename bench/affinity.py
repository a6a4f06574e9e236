"""Measures how much of each conversation comes from an engine's cache, under each routing policy.

Each policy gets its own llama-servers, so that none starts warm. Conversations share one system
prompt, and take their turns in a seeded random order.
"""

import argparse
import contextlib
import json
import random
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from serving import SMOL, serving

SYSTEM = "You are the help desk of a small railway. Answer in one short sentence, and be polite."
WORDS = "train ticket station late platform bridge signal night fare seat window north south river".split()


@dataclass
class Conversation:
    rng: random.Random
    messages: list[dict[str, str]] = field(default_factory=lambda: [{"role": "system", "content": SYSTEM}])
    # The tokens that an engine computed for the turn before. The last that it drew never went in.
    held: int = 0
    reusable: int = 0
    cached: int = 0
    backends: list[str] = field(default_factory=list)

    def turn(self, url: str) -> None:
        self.messages.append({"role": "user", "content": " ".join(self.rng.choices(WORDS, k=12)) + "?"})
        body = {"model": "m", "messages": self.messages, "temperature": 0, "max_tokens": 4}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
        with urllib.request.urlopen(request) as response:
            reply = json.load(response)
            self.backends.append(response.headers["x-roundhouse-backend"])
        usage = reply["usage"]
        self.reusable += self.held
        self.cached += min(usage["prompt_tokens_details"]["cached_tokens"], self.held)
        self.held = usage["total_tokens"] - 1
        self.messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})


def measure(args: argparse.Namespace, balance: str) -> str:
    names = [f"e{number}" for number in range(args.engines)]
    with contextlib.ExitStack() as stack:
        llama = [args.llama_server, "-m", args.gguf, "--host", "127.0.0.1", "--port", "{port}", "-t", "1"]
        # Left to itself, it overwrites a slot that shares only the system prompt, without saving it.
        llama += ["-np", "4", "-c", "2048", "--slot-prompt-similarity", "0"]
        urls = {name: stack.enter_context(serving(llama)).url for name in names}
        lines = [f"backends.{name} = {{ driver = 'llamacpp', url = '{url}' }}" for name, url in urls.items()]
        lines.append(f"models.m = {{ backends = {names}, tokenizer = '{args.tokenizer}', balance = '{balance}' }}")
        command = [args.roundhouse, "serve", "--config", "{config}", "--listen", "127.0.0.1:{port}"]
        url = stack.enter_context(serving(command, "\n".join(lines))).url

        conversations = [Conversation(random.Random(seed)) for seed in range(args.conversations)]
        order = random.Random(0)
        with ThreadPoolExecutor(args.concurrency) as clients:
            for _ in range(args.turns):
                order.shuffle(conversations)
                list(clients.map(lambda conversation: conversation.turn(url), conversations))

    cached = sum(one.cached for one in conversations) / sum(one.reusable for one in conversations)
    loads = Counter(backend for one in conversations for backend in one.backends)
    stayed = sum(a == b for one in conversations for a, b in zip(one.backends, one.backends[1:], strict=False))
    followers = args.conversations * (args.turns - 1)
    busiest = max(loads.values()) * args.engines / loads.total()
    return f"| {balance} | {cached:.1%} | {stayed} of {followers} | {busiest:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roundhouse", default="target/dist/roundhouse")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--tokenizer", default=SMOL)
    parser.add_argument("--balance", nargs="+", default=["affinity", "round-robin"])
    for name, default in [("engines", 4), ("conversations", 40), ("turns", 5), ("concurrency", 4)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    print("| `balance` | reusable tokens cached | turns on the same engine | busiest engine over the mean |")
    print("|---|---|---|---|")
    for balance in args.balance:
        print(measure(args, balance), flush=True)


if __name__ == "__main__":
    main()
