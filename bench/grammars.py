#!/usr/bin/env python3
"""Samples replies to varied JSON Schemas at temperature 1: how many finish, how many are valid, and how fast.

Needs the jsonschema package. Each reply is timed against a free one of the same prompt and length.
"""

import importlib
import json
import random
import sys
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

from serving import SMOL, Json, Server, arguments, roundhouse, serving

MAX_TOKENS = 1024
TEXT: Json = {"type": "string"}
FIELDS: dict[str, Json] = {
    "name": TEXT,
    "city": TEXT,
    "summary": TEXT,
    "title": {"type": "string", "minLength": 3, "maxLength": 40},
    "code": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    "slug": {"type": "string", "pattern": "^[a-z]+(-[a-z]+){0,3}$"},
    "date": {"type": "string", "format": "date"},
    "updated": {"type": "string", "format": "date-time"},
    "email": {"type": "string", "format": "email"},
    "id": {"type": "string", "format": "uuid"},
    "address": {"type": "string", "format": "ipv4"},
    "count": {"type": "integer"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "dozens": {"type": "integer", "multipleOf": 12},
    "price": {"type": "number"},
    "rating": {"type": "number", "exclusiveMinimum": 0, "maximum": 5},
    "active": {"type": "boolean"},
    "status": {"enum": ["open", "closed", "pending", None]},
    "unit": {"type": "string", "enum": ["°C", "°F", "kelvin"]},
    "version": {"const": 2},
    "nickname": {"type": ["string", "null"]},
    "size": {"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["small", "large"]}]},
    "score": {"allOf": [{"type": "integer", "minimum": -5}, {"maximum": 99}]},
    "tags": {"type": "array", "items": TEXT},
    "point": {"type": "array", "prefixItems": [{"type": "number"}] * 2, "items": False, "minItems": 2},
    "totals": {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 4},
}
PARTS = ["owner", "item", "place", "event", "source", "parent"]


def record(rng: random.Random, depth: int, shared: Json, tag: Json | None = None) -> Json:
    """An object of plain fields and nested parts. Named parts go into `shared`."""
    properties = (tag or {}) | {name: FIELDS[name] for name in rng.sample(sorted(FIELDS), rng.randint(1, 4 - depth))}
    if depth < 2 and rng.random() < 0.7 - depth * 0.5:
        properties[rng.choice(PARTS)] = part(rng, depth + 1, shared)
    required = [name for place, name in enumerate(properties) if place == 0 or rng.random() < 0.8]
    closed = {"additionalProperties": False} if rng.random() < 0.9 else {}
    return {"type": "object", "properties": properties, "required": required, **closed}


def part(rng: random.Random, depth: int, shared: Json) -> Json:
    def named(schema: Json) -> Json:
        name = f"part{len(shared)}"
        shared[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    match rng.choice(["object", "list", "reference", "union", "chain"]):
        case "object":
            return record(rng, depth, shared)
        case "list":
            return {"type": "array", "items": record(rng, depth, shared), "minItems": 1, "maxItems": 3}
        case "reference":
            return named(named(record(rng, depth, shared)))
        case "union":
            return {"oneOf": [named(record(rng, depth, shared, {"kind": {"const": kind}})) for kind in "ab"]}
        case _:
            link = record(rng, depth, shared)
            link["properties"]["next"] = {"anyOf": [reference := named(link), {"type": "null"}]}
            return reference


def schemas(count: int) -> list[Json]:
    rng = random.Random(1)
    found: dict[str, Json] = {}
    while len(found) < count:
        shared: Json = {}
        schema = record(rng, 0, shared) | ({"$defs": shared} if shared else {})
        found[json.dumps(schema)] = schema
    return list(found.values())


def ask(server: Server, case: tuple[int, Json], length: int | None) -> Json:
    """A reply under the case's schema, or a free one of `length` tokens."""
    seed, schema = case
    prompt = f"Make up an example, as JSON with the fields {', '.join(schema['properties'])}."
    body: Json = {"messages": [{"role": "user", "content": prompt}], "temperature": 1, "seed": seed}
    if length is None:
        form = {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}}
        body |= {"response_format": form, "max_tokens": MAX_TOKENS}
    else:
        body |= {"max_tokens": length, "ignore_eos": True}
    try:
        reply = server.post("/v1/chat/completions", body)
    except urllib.error.HTTPError as error:
        return {"finish_reason": "error", "message": {"content": error.read().decode()}, "tokens": 1}
    return dict(reply["choices"][0], tokens=reply["usage"]["completion_tokens"])


def measure(server: Server, cases: list[tuple[int, Json]], streams: int) -> list[Json]:
    """The two kinds of reply take turns, on prompts that are cached. Compiling counts."""
    replies: list[Json] = []
    bound = free = 0.0
    turn = 1 if streams == 1 else 3 * streams
    with ThreadPoolExecutor(streams) as pool:
        for some in (cases[first : first + turn] for first in range(0, len(cases), turn)):
            list(pool.map(lambda case: ask(server, case, 1), some))
            start = time.perf_counter()
            answers = list(pool.map(lambda case: ask(server, case, None), some))
            middle = time.perf_counter()
            list(pool.map(lambda case, answer: ask(server, case, answer["tokens"]), some, answers))
            bound, free, replies = bound + middle - start, free + time.perf_counter() - middle, replies + answers
    tokens = sum(reply["tokens"] for reply in replies)
    print(f"{len(cases)} schemas, {streams} at once: {tokens / bound:.0f} tokens/s", end="")
    print(f", against {tokens / free:.0f} without a grammar: {free / bound:.0%}", flush=True)
    return replies


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--schemas", type=int, default=200)
    parser.add_argument("--alone", type=int, default=20, help="how many of them are first run one at a time")
    options = parser.parse_args()
    jsonschema = importlib.import_module("jsonschema")
    cases = list(enumerate(schemas(options.schemas)))
    with serving(roundhouse(options, SMOL)) as server:
        server.post("/v1/completions", {"prompt": "{", "guided_choice": ["}"]})
        replies = measure(server, cases[: options.alone], 1) + measure(server, cases[options.alone :], 16)

    finished = valid = errors = 0
    for (seed, schema), reply in zip(cases, replies, strict=True):
        text, reason = reply["message"]["content"], reply["finish_reason"]
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        is_valid = reason == "stop" and validator.is_valid(json.loads(text))
        finished, valid, errors = finished + (reason == "stop"), valid + is_valid, errors + (reason == "error")
        if not is_valid:
            print(f"schema {seed} ended with {reason}: {text[-200:]!r}")
    short = sum(reply["finish_reason"] == "stop" and reply["tokens"] <= MAX_TOKENS / 2 for reply in replies)
    print(f"{finished} of {len(cases)} finished within {MAX_TOKENS} tokens, {short} within half that; ", end="")
    print(f"{valid} are valid; {errors} errors")
    sys.exit(errors > 0 or valid < finished or finished < 0.95 * len(cases))


if __name__ == "__main__":
    main()
