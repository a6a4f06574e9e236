"""Tool calls and reasoning are parsed as real templates write them, and as real models were recorded to."""

import json
from pathlib import Path
from typing import Any

import pytest
from conftest import Gateway
from reference import TOOLS, USER, written_calls, written_reasoning
from replay_tool_calls import replay, summary
from scripted_engine import chat

CALLS: list[tuple[str, dict[str, Any]]] = [
    ("save_file", {"path": "a.txt", "body": 'Say "é",\n  <b>now</b>', "size": 12, "sync": True, "tags": ["x", "y"]}),
    ("copy_file", {"path": "404"}),
]


def is_parsed_back(gateway: Gateway, model: str, text: str, calls: list[tuple[str, dict[str, Any]]]) -> bool:
    gateway.script(text)
    for stream in [False, True]:
        body = {"model": model, "messages": [USER], "tools": TOOLS, "stream": stream}
        said = chat(gateway.url, body)
        try:
            parsed = [(name, json.loads(arguments)) for name, arguments in said["calls"]]
        except ValueError:
            parsed = []
        if parsed != calls or said["content"] or said["reasoning"]:
            print(f"{model} writes {text!r}, which gives {said}")
            return False
    return True


@pytest.mark.parametrize("markers", ["original", "renamed"])
def test_what_a_template_writes_for_calls_is_parsed_back(gateway: Gateway, markers: str) -> None:
    results = []
    for model, source in (gateway.original if markers == "original" else gateway.renamed).items():
        # Some templates take only one call in a turn.
        for calls in [CALLS, CALLS[:1]]:
            if text := written_calls(source, calls):
                results.append(is_parsed_back(gateway, model, text, calls))
                break
    print(f"{sum(results)} of the {len(results)} templates that write calls are parsed back, with {markers} markers")
    assert len(results) > 100 and sum(results) >= 0.95 * len(results)


@pytest.mark.parametrize("markers", ["original", "renamed"])
def test_reasoning_is_separated_as_a_template_writes_it_despite_stop_strings(gateway: Gateway, markers: str) -> None:
    results = {}
    for model, source in (gateway.original if markers == "original" else gateway.renamed).items():
        if text := written_reasoning(source, "Why", "Done"):
            gateway.script(text)
            fields = {"tools": TOOLS, "stop": ["\n", "y"], "chat_template_kwargs": {"enable_thinking": True}}
            said = chat(gateway.url, {"model": model, "messages": [USER], **fields})
            results[model] = (said["reasoning"], said["content"])
    wrong = {model: result for model, result in results.items() if result != ("Why", "Done")}
    print(f"{len(results) - len(wrong)} of {len(results)} have their reasoning separated, with {markers} markers")
    assert len(results) > 50 and not wrong


def test_recorded_outputs_of_each_family_are_parsed(binary: Path) -> None:
    score = replay(binary, [])
    print(summary(score))
    passed = sum(counts[True] for counts in score.values())
    assert passed >= 0.95 * sum(counts.total() for counts in score.values()) > 400
    assert [family for family, counts in score.items() if counts[True] < 0.9 * counts.total()] == []
