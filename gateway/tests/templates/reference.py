"""What transformers renders with a template, which is what the model was trained on."""

import itertools
import json
import re
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Message = dict[str, Any]

USER = {"role": "user", "content": "Go on"}
PROPERTIES = {
    "path": {"type": "string", "description": "Where to save."},
    "body": {"type": "string", "description": "What to save."},
    "size": {"type": "integer", "description": "The most bytes."},
    "sync": {"type": "boolean", "description": "Whether to wait."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Keeps a file.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["path"]},
        },
    }
    for name in ["save_file", "copy_file"]
]


def render(source: str, messages: list[Message], add_generation_prompt: bool) -> str | None:
    """Returns `None` if the template fails."""
    try:
        rendered, _ = render_jinja_template(
            [messages],
            tools=list(TOOLS),
            chat_template=source,
            add_generation_prompt=add_generation_prompt,
            bos_token="<s>",
            eos_token="</s>",
        )
    except Exception:  # noqa: BLE001 (a template can raise anything)
        return None
    return str(rendered[0])


def call(id: str, name: str, arguments: Any) -> Message:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def without_common_start(units: list[str], other: list[str]) -> list[str]:
    pairs = enumerate(zip(units, other, strict=False))
    return units[next((place for place, (a, b) in pairs if a != b), min(len(units), len(other))) :]


def after_user(source: str, turns: list[Message]) -> list[str]:
    """The markers, words and characters that follow the user's words: those of `turns`, or else of the prompt."""
    text = render(source, [USER, *turns], not turns) or ""
    return re.findall(r"(?s)<[^<>]*>|\[/?\w+\]|\w+|.", text.rpartition(USER["content"])[2])


def written_reasoning(source: str, reasoning: str, answer: str) -> str | None:
    """What a model writes to reason and then answer, according to its template. `None` if that shows no reasoning."""
    source = "{%- set enable_thinking = true %}{%- set thinking = true %}" + source
    fields = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning)
    turn = after_user(source, [{"role": "assistant", "content": answer, **fields}])
    before, found, _ = "".join(without_common_start(turn, after_user(source, []))).partition(answer)
    return before + found if reasoning in before else None


def written_calls(source: str, calls: list[tuple[str, dict[str, Any]]]) -> str | None:
    """What a model writes for a turn of `calls`, according to its template. `None` if that does not show them."""
    # Some templates want arguments as text, and some take the tool's name from the id.
    for as_text, id_pattern in itertools.product([False, True], ["call0000{0}", "functions.{1}:{0}"]):
        listed = [
            call(id_pattern.format(place, name), name, json.dumps(arguments) if as_text else arguments)
            for place, (name, arguments) in enumerate(calls)
        ]
        turn = after_user(source, [{"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": listed}])
        answer = after_user(source, [{"role": "assistant", "content": "Done", "reasoning_content": ""}])
        turn = without_common_start(turn, after_user(source, []))
        end = len(without_common_start(turn[::-1], answer[::-1]))
        # A marker may be a word between two tags, of which the second ends other markers too.
        text = "".join(turn[: end + 1 if end and turn[end - 1].isalpha() else end])
        if "{'path'" not in text and all(name in text and arguments["path"] in text for name, arguments in calls):
            return text
    return None
