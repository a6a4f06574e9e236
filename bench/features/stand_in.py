"""An engine that answers at once, as vLLM would, with as many tokens or vectors as it is asked for."""

import base64
import json
import random
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from serving import Json, Server

DIMENSIONS = 1024
# In SmolLM2's vocabulary.
WORD_ID, BRACE_ID = 2229, 107
MODELS = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 2_000_000}]}


@cache
def stream(tokens: int, is_chat: bool, alternatives: int) -> bytes:
    top = range(WORD_ID, WORD_ID + alternatives)
    choice: Json
    if is_chat:
        entry = {"token": " word", "logprob": -0.123456, "bytes": list(b" word")}
        scores: Json = {"content": [entry | {"top_logprobs": [entry for _ in top]}]}
        choice = {"delta": {"content": " word"}}
    else:
        names = {f"token_id:{other}": -0.123456 for other in top}
        scores = {"tokens": [f"token_id:{WORD_ID}"], "token_logprobs": [-0.123456], "top_logprobs": [names]}
        choice = {"text": " word", "token_ids": [WORD_ID]}
    choice |= {"index": 0, "logprobs": scores if alternatives else None}
    events: list[Json] = [{"choices": [choice | {"finish_reason": None}]}] * (tokens - 1)
    events.append({"choices": [choice | {"finish_reason": "length"}]})
    events.append({"choices": [], "usage": {"prompt_tokens": 200, "completion_tokens": tokens}})
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    lines = [json.dumps(head | event, separators=(",", ":")) for event in events] + ["[DONE]"]
    return "".join(f"data: {line}\n\n" for line in lines).encode()


@cache
def vectors(count: int, is_base64: bool) -> bytes:
    numbers = [random.gauss(0, 0.03) for _ in range(DIMENSIONS)]
    vector = base64.b64encode(struct.pack(f"<{DIMENSIONS}f", *numbers)).decode() if is_base64 else numbers
    data = [{"object": "embedding", "index": index, "embedding": vector} for index in range(count)]
    return json.dumps({"data": data, "usage": {"prompt_tokens": 10 * count}}).encode()


def answer(path: str, body: Json) -> bytes:
    """The peer relays a client's own request, so this answers the other APIs too, with a reply of the usual size."""
    if "embed" in path:
        return vectors(len(body["input"]), body.get("encoding_format") == "base64")
    settings = body | body.get("options", {}) | body.get("parameters", {})
    limits = ["max_tokens", "max_output_tokens", "max_new_tokens", "num_predict"]
    tokens = next((settings[name] for name in limits if name in settings), 1)
    alternatives = body.get("top_logprobs") or body.get("logprobs") or 0
    reply = stream(tokens * body.get("n", 1), path != "/v1/completions", int(alternatives))
    # The gateway checks that a reply under a grammar begins as it must.
    if "structured_outputs" in body:
        reply = reply.replace(b'" word","token_ids":[%d]' % WORD_ID, b'"{","token_ids":[%d]' % BRACE_ID, 1)
    return reply


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, body: bytes) -> None:
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))

    def do_GET(self) -> None:
        self.reply(json.dumps(MODELS).encode())

    def do_POST(self) -> None:
        self.reply(answer(self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))))


@contextmanager
def stand_in() -> Iterator[Server]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Server(server.server_address[1], pid=0)
        server.shutdown()
