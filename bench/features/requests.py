"""The parts that requests of both halves of the measurement are made of."""

import json

from light import passage
from serving import Json


def turns(count: int, size: int) -> list[Json]:
    """An odd `count` ends with the user's."""
    return [{"role": ["user", "assistant"][index % 2], "content": passage(size)} for index in range(count)]


def schema(fields: int) -> Json:
    kinds: list[Json] = [{"type": "string"}, {"type": "integer", "minimum": 0}, {"enum": ["open", "closed", "late"]}]
    properties = {f"field_{index}": kinds[index % 3] | {"description": passage(60)} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def response_format(fields: int) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": schema(fields)}}}


def tools(count: int, strict: bool = False) -> list[Json]:
    functions = (
        {"name": f"tool_{index}", "description": passage(300), "parameters": schema(5)} for index in range(count)
    )
    return [{"type": "function", "function": function | {"strict": strict}} for function in functions]


def agent_turns(steps: int) -> list[Json]:
    """A task, and so many calls with their results."""
    messages = turns(1, 500)
    for step in range(steps):
        function = {"name": "tool_0", "arguments": json.dumps({"field_0": passage(300)})}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": passage(1500)})
    return messages
