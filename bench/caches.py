#!/usr/bin/env python3
"""Measures what the native engine's caches do for a GGUF file whose layers are recurrent, or have sliding windows.

It reports how much of each turn of a conversation is cached, and the memory that one long prompt takes.
"""

import random
from pathlib import Path

from compare import FORCED, WORDS, complete, first_token, fresh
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


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--long", type=int, metavar="TOKENS", help="measure the memory for so long a prompt instead")
    options = parser.parse_args()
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
