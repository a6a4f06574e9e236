"""A client for many streams at once. It only counts bytes, so that one process keeps up with a GPU."""

import json
import selectors
import socket
import time
from dataclasses import dataclass, field

from serving import Json, Server

from .checkpoints import TOKEN_MARK
from .jobs import Failed

# A stream's first steps share their batch with prompts, or capture a graph.
WARM_UP_SHARE = 0.2


@dataclass
class Stream:
    received: bytearray = field(default_factory=bytearray)
    # The time at which each token came.
    arrivals: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Throughput:
    streams: int
    tokens_per_second: float
    # False if some stream ended before all had warmed up. The rate is then that of the whole run, prompts too.
    steady: bool
    # The share of one core that this client used. Near 1, it may have been the limit.
    client_load: float

    def __str__(self) -> str:
        step = f"{1e3 * self.streams / self.tokens_per_second:.2f} ms a step" if self.steady else "with the prompts"
        return f"{self.tokens_per_second:,.0f} tokens/s ({step})"


def encode(request: Json) -> bytes:
    body = json.dumps(request).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def receive(server: Server, messages: list[bytes]) -> list[Stream]:
    streams = [Stream() for _ in messages]
    mark = TOKEN_MARK.encode()
    with selectors.DefaultSelector() as selector:
        connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in messages]
        for connection, message, stream in zip(connections, messages, streams, strict=True):
            connection.sendall(message)
            selector.register(connection, selectors.EVENT_READ, (connection, stream))
        while selector.get_map():
            for key, _ in selector.select():
                connection, stream = key.data
                if data := connection.recv(1 << 16):
                    stream.received += data
                    stream.arrivals += [time.perf_counter()] * data.count(mark)
                else:
                    selector.unregister(connection)
                    connection.close()
    return streams


def measure(server: Server, requests: list[Json], output_tokens: int) -> Throughput:
    """The rate over the time in which every stream is generating."""
    common = {"model": "bench", "stream": True, "max_tokens": output_tokens}
    messages = [encode(common | request) for request in requests]
    start, processor_start = time.perf_counter(), time.process_time()
    streams = receive(server, messages)
    seconds = time.perf_counter() - start
    client_load = (time.process_time() - processor_start) / seconds

    for stream in streams:
        if len(stream.arrivals) != output_tokens or b"[DONE]" not in stream.received:
            ending = stream.received[-300:].decode(errors="replace")
            raise Failed(f"a stream ended after {len(stream.arrivals)} of {output_tokens} tokens, with {ending!r}")

    first = max(stream.arrivals[int(WARM_UP_SHARE * output_tokens)] for stream in streams)
    # The last tokens come with the work of ending a request.
    last = min(stream.arrivals[-2] for stream in streams)
    if last <= first:
        return Throughput(len(streams), len(streams) * output_tokens / seconds, False, client_load)
    # Each stream's own pace, from token to token, so that the window's ends do not cut a step in two.
    rate = 0.0
    for stream in streams:
        before = max(index for index, arrival in enumerate(stream.arrivals) if arrival <= first)
        after = min(index for index, arrival in enumerate(stream.arrivals) if arrival >= last)
        rate += (after - before) / (stream.arrivals[after] - stream.arrivals[before])
    return Throughput(len(streams), rate, True, client_load)
