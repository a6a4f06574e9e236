#!/usr/bin/env python3
"""One stream with `--speculate` beside one without: the same requests, on cached prompts, taking turns.

Each round has new servers, since one would guess a reply from the round before.
"""

import inspect
import re
import sys
import textwrap
import time

from caches import settle
from serving import ROOT, SMOL, Json, Server, arguments, roundhouse, serving


def tasks() -> dict[str, Json]:
    licence = " ".join((ROOT / "LICENSE").read_text().split())
    prose = licence[licence.index("Subject to the terms and conditions of this License") :][:1100]
    code = inspect.getsource(textwrap.dedent)
    edited = "The same text, with 'Author' in place of each 'Contributor':"
    renamed = "# The same function, with `margin` renamed to `prefix`.\ndef dedent(source):"
    story = {"prompt": "Once upon a time, a signalman found", "temperature": 1, "seed": 1}
    return {
        "copy prose": {"prompt": f"Text:\n{prose}\n\nThe same text again:\n{prose[:20]}"},
        "edit prose": {"prompt": f"Text:\n{prose}\n\n{edited}\n{prose[:65]}Author"},
        "edit code": {"prompt": f"{code}\n\n{renamed}"},
        "write a story": story,
        "write about the prose": {"prompt": f"{prose}\n\nIn plain words, this means", "temperature": 1, "seed": 1},
        "write the story again": story,
    }


def guesses(server: Server) -> list[int]:
    metrics = server.get("/metrics")
    return [int(re.findall(rf"backend_{kind}_tokens_total\S* (\d+)", metrics)[0]) for kind in ("confirmed", "drafted")]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--speculate", default="16")
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=5, help="each server's best counts")
    options = parser.parse_args()
    commands = [roundhouse(options, options.model, "--speculate", draft) for draft in ("0", options.speculate)]
    best = {name: [0.0, 0.0] for name in tasks()}
    counts = {}
    for _ in range(options.rounds):
        with serving(commands[0]) as plain, serving(commands[1]) as drafting:
            settle(drafting)
            for name, task in tasks().items():
                body = {"temperature": 0, "max_tokens": options.tokens, "ignore_eos": True} | task
                texts, before = set(), guesses(drafting)
                for index, server in enumerate([plain, drafting]):
                    server.post("/v1/completions", body | {"max_tokens": 1})
                    start = time.perf_counter()
                    texts.add(server.post("/v1/completions", body)["choices"][0]["text"])
                    best[name][index] = max(best[name][index], options.tokens / (time.perf_counter() - start))
                if len(texts) > 1:
                    sys.exit(f"the replies to `{name}` differ: {texts}")
                counts[name] = [now - then for now, then in zip(guesses(drafting), before, strict=True)]
    print("| task | plain, tokens/s | speculating | ratio | guesses right |\n|---|---|---|---|---|")
    for name, (slow, fast) in best.items():
        print(f"| {name} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} | {counts[name][0]} of {counts[name][1]} |")


if __name__ == "__main__":
    main()
