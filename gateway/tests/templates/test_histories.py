"""The histories that agents send render on every real template."""

import copy
import difflib
import json
import re
import urllib.error
import urllib.request
from typing import Any

import pytest
from conftest import Gateway
from reference import TOOLS, Message, call, render


def said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def step(content: str, reasoning: str, *paths: str) -> list[Message]:
    """A turn of the assistant's with a call for each of `paths`, and their results."""
    calls = [call(f"call0000{path}", "save_file", {"path": f"file-{path}", "size": 1}) for path in paths]
    results = [said("tool", f"result-{path}", tool_call_id=f"call0000{path}", name="save_file") for path in paths]
    return [said("assistant", content, reasoning_content=reasoning, tool_calls=calls), *results]


SYSTEM = said("system", "text-system")
USER = said("user", "text-first")
AGAIN = said("user", "text-again")
ANSWER = said("assistant", "text-answer", reasoning_content="thought-answer")
AGENT = [SYSTEM, USER, *step("", "thought-a", "a", "b"), *step("", "thought-c", "c"), ANSWER, AGAIN]
AGENT += step("", "thought-d", "d")
HISTORIES = {
    "several steps": AGENT,
    "words beside calls": [USER, *step("text-beside", "thought-a", "a", "b")],
    "a user after results": [SYSTEM, USER, *step("", "", "a"), AGAIN],
    "a late system message": [USER, *step("", "", "a"), said("system", "text-late"), AGAIN],
    "repeated roles": [SYSTEM, said("developer", "text-developer"), USER, AGAIN, ANSWER, *step("", "", "a")],
    "the assistant first": [SYSTEM, ANSWER, USER],
    "an empty answer": [USER, said("assistant", ""), AGAIN],
    "a result without its call": [USER, ANSWER, step("", "", "a")[1], AGAIN],
    "a call without its result": [USER, step("", "", "a")[0], AGAIN],
}
# These take only a text to speak, sing or translate.
NOT_FOR_CHAT = re.compile(r".*-tts|google-translategemma.*")
# Here, as in transformers, these drop the words beside a call, and most the system message during a step.
DROPS_WORDS = re.compile(r"(?i).*mistral.(nemo|7b_v0_3|small-3.2).*")
# transformers garbles the tools in these: it reads `.items` as Python's method, and escapes JSON as HTML.
GARBLED = ["CohereForAI-c4ai-command-r-plus-tool_use", "meetkai-functionary-medium-v3.1"]


def prompt(gateway: Gateway, model: str, messages: list[Message]) -> str:
    """The gateway's prompt, or its error."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for function in (listed["function"] for listed in message.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"])
    body = json.dumps({"model": model, "messages": messages, "tools": TOOLS}).encode()
    request = urllib.request.Request(f"{gateway.url}/chat_tokenize", body, {"content-type": "application/json"})
    try:
        return str(json.load(urllib.request.urlopen(request))["templated_text"])
    except urllib.error.HTTPError as error:
        return f"{error.code}: {error.read().decode()}"


def missing(text: str, messages: list[Message]) -> list[str]:
    """What `text` lacks of the tools, the calls and the words in `messages`."""
    paths = [listed["function"]["arguments"]["path"] for it in messages for listed in it.get("tool_calls", [])]
    return [word for word in ["copy_file", *paths, *(it["content"] for it in messages)] if word not in text]


@pytest.mark.parametrize("history", HISTORIES)
def test_a_history_renders_on_every_template_and_loses_nothing(gateway: Gateway, history: str) -> None:
    faults = {}
    for model in gateway.original:
        if NOT_FOR_CHAT.fullmatch(model):
            continue
        text = prompt(gateway, model, HISTORIES[history])
        lost = missing(text, HISTORIES[history])
        if DROPS_WORDS.fullmatch(model):
            lost = [
                word for word in lost if word not in ["text-system", "text-developer", "text-beside", "text-answer"]
            ]
        if lost:
            faults[model] = text if text[:3].isdigit() else lost
            print(history, model, faults[model])
    assert not faults


def test_a_history_that_transformers_renders_whole_gets_the_same_prompt(gateway: Gateway) -> None:
    # The API takes reasoning under either name, and a template may read only one.
    history = [it | {"reasoning": it["reasoning_content"]} if "reasoning_content" in it else it for it in AGENT]
    compared = 0
    different = []
    for model, source in gateway.original.items():
        expected = render(source, history, True)
        if expected is None or missing(expected, AGENT):
            continue
        compared += 1
        text = prompt(gateway, model, AGENT)
        if text != expected:
            different.append(model)
        if text != expected and model not in GARBLED:
            print(model, *list(difflib.unified_diff(expected.split("\n"), text.split("\n"), n=0))[2:8], sep="\n  ")
    print(f"{compared - len(different)} of {compared} prompts are those of transformers")
    assert compared > 100 and different == GARBLED
