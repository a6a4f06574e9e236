#!/usr/bin/env python3
"""Measures what the native engine's caches do for a GGUF file whose layers are recurrent, or have sliding windows.

It reports how much of each turn of a conversation is cached, and the memory that one long prompt takes. For any model, it
times the first token of a long prompt before and after a restart, with `--kv-cache-dir`.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from compare import FORCED, WORDS, complete, first_token, fresh, seconds
from serving import Server, arguments, roundhouse, serving

TURNS = 5
FIRST_PROMPT = 2800
REPLY = 150
QUESTION = 150
# The tokens that open a reply, which a template changes in the next turn.
OPENING = 4


def conversation(server: Server, keeps_replies: bool) -> str:
    prompt, shares = fresh(FIRST_PROMPT), []
    for _ in range(TURNS):
        body = {"prompt": prompt, "max_tokens": REPLY, "temperature": 0, "logit_bias": {str(FORCED): 100}}
        usage = server.post("/v1/completions", body)["usage"]
        shares.append(f"{usage['prompt_tokens_details']['cached_tokens']} of {len(prompt)}")
        if keeps_replies:
            prompt = prompt + [FORCED] * REPLY + fresh(QUESTION)
        else:
            prompt = prompt[:-OPENING] + random.choices(WORDS, k=OPENING + REPLY + QUESTION)
    return ", ".join(shares)


def settle(server: Server) -> None:
    """Waits until the server is idle: it has repacked its weights, and saved what it has computed."""
    used = -1.0
    while server.processor_seconds() - used > 0.02:
        used = server.processor_seconds()
        time.sleep(0.5)


def forget_pages(folder: str) -> None:
    """Drops a folder's files from the system's page cache, so that they come from the disk."""
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(options: argparse.Namespace) -> None:
    prompt = fresh(options.restart)

    def first_token_seconds(*flags: str) -> float:
        # The server ends by SIGKILL.
        with serving(roundhouse(options, options.model, *flags), ready=first_token) as server:
            settle(server)
            taken = seconds(server, [prompt], 1)
            settle(server)
            return taken

    plain = first_token_seconds()
    print(f"| first token of {len(prompt)} | seconds | times sooner |\n|---|---|---|\n| computed | {plain:.2f} | |")
    with tempfile.TemporaryDirectory() as folder:
        for name in ["computed and saved", "after a restart", "after a restart, from the disk itself"]:
            if name.endswith("itself"):
                forget_pages(folder)
            taken = first_token_seconds("--kv-cache-dir", folder)
            print(f"| {name} | {taken:.2f} | {plain / taken:.2f} |", flush=True)
        print(f"the folder has {sum(path.stat().st_size for path in Path(folder).glob('*/*')) >> 20} MiB")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--long", type=int, metavar="TOKENS", help="measure the memory for so long a prompt instead")
    parser.add_argument("--restart", type=int, metavar="TOKENS", help="time so long a prompt over a restart instead")
    options = parser.parse_args()
    if options.restart:
        restart(options)
        return
    with serving(roundhouse(options, options.model), ready=first_token) as server:
        if options.long:
            # Whole steps first, so that the weights are in place and every buffer has been touched.
            for _ in range(8):
                complete(server, [FORCED] * 256 + fresh(1), 64)
            before = server.peak_mib()
            complete(server, fresh(options.long), 1)
            print(f"a prompt of {options.long} tokens takes {server.peak_mib() - before:.0f} MiB")
            return
        print(f"cached, with the replies as they were: {conversation(server, True)}")
        print(f"cached, with the replies rewritten: {conversation(server, False)}")


if __name__ == "__main__":
    main()
