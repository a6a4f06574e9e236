"""Drives the server at the URL given with five official clients. `m` is any model, and `e` makes embeddings."""

import json
import sys
import typing

import anthropic
import huggingface_hub
import ollama
import openai
import pydantic
import text_generation

url = sys.argv[1]
messages = [{"role": "user", "content": "Set the signal."}]


class Signal(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    colour: typing.Literal["red", "green"]


schema = Signal.model_json_schema()
function = {"name": "signal", "description": "Sets it.", "parameters": schema}
tools = [{"type": "function", "function": function}]


def refuses(kind, call, **arguments):
    try:
        call(**arguments)
    except kind:
        return True
    return False


# Each API is to give the same greedy text, whole and streamed.
client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
ask = {"model": "m", "messages": messages, "temperature": 0}
answer = client.chat.completions.create(**ask, max_tokens=4).choices[0].message.content
sequel = client.completions.create(model="m", prompt="Once", max_tokens=4, temperature=0).choices[0].text
vector = client.embeddings.create(model="e", input=["a siding", "a train"]).data[0].embedding
assert answer and sequel and abs(sum(value**2 for value in vector) - 1) < 1e-3


def is_vector(other):
    return max(abs(a - b) for a, b in zip(vector, other, strict=True)) < 1e-2


assert client.chat.completions.parse(**ask, response_format=Signal).choices[0].message.parsed.colour
forced = {"tools": [openai.pydantic_function_tool(Signal)], "tool_choice": "required", "parallel_tool_calls": False}
with client.chat.completions.stream(**ask, **forced) as stream:
    assert stream.get_final_completion().choices[0].message.tool_calls[0].function.parsed_arguments.colour
ask = {"model": "m", "input": messages, "temperature": 0}
assert client.responses.create(**ask, max_output_tokens=4).output_text == answer
assert client.responses.parse(**ask, text_format=Signal).output_parsed.colour
with client.responses.stream(**ask, **forced) as stream:
    (call,) = stream.get_final_response().output
result = {"type": "function_call_output", "call_id": call.call_id, "output": call.parsed_arguments.colour}
assert client.responses.create(model="m", input=[*messages, call, result], max_output_tokens=1).usage.output_tokens == 1

client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
ask = {"model": "m", "messages": messages, "extra_body": {"temperature": 0}}
whole = client.messages.create(**ask, max_tokens=4)
with client.messages.stream(**ask, max_tokens=4) as stream:
    assert whole.content[0].text == stream.get_final_text() == answer
counted = client.messages.count_tokens(model="m", messages=messages).input_tokens
assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
forced = {"tools": [{"name": "signal", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "signal"}}
with client.messages.stream(**ask, **forced, max_tokens=99) as stream:
    assert Signal(**stream.get_final_message().content[0].input)
assert refuses(anthropic.NotFoundError, client.messages.create, model="absent", messages=messages, max_tokens=1)

client = ollama.Client(url)
ask = {"model": "m", "options": {"temperature": 0, "num_predict": 4}}
assert client.chat(**ask, messages=messages).message.content == answer
assert "".join(part.message.content for part in client.chat(**ask, messages=messages, stream=True)) == answer
assert "".join(part.response for part in client.generate(**ask, prompt="Once", raw=True, stream=True)) == sequel
assert Signal.model_validate_json(client.generate("m", "Set it.", format=schema).response)
assert is_vector(client.embed("e", "a siding").embeddings[0])
assert [model.model for model in client.list().models] == [model.name for model in client.ps().models] == ["e", "m"]
assert "tools" in client.show("m").capabilities
assert refuses(ollama.ResponseError, client.show, model="absent")

client = text_generation.Client(url, timeout=120)
whole = client.generate("Once", max_new_tokens=4)
*_, last = client.generate_stream("Once", max_new_tokens=4)
assert whole.generated_text == last.generated_text == sequel
assert whole.details.generated_tokens == last.details.generated_tokens == len(whole.details.tokens)
assert client.chat(messages, max_tokens=4, temperature=0).choices[0].message.content == answer
parts = client.chat(messages, max_tokens=4, temperature=0, stream=True)
assert "".join(part.choices[0].delta.content for part in parts) == answer
assert refuses(text_generation.errors.ValidationError, client.generate, prompt="Once", stop_sequences=list("abcde"))

client = huggingface_hub.InferenceClient(url, provider="hf-inference")
# It posts to `/`, where TGI repeats the prompt unless told not to.
assert client.text_generation("Once", max_new_tokens=4) == "Once" + sequel
assert client.text_generation("Once", max_new_tokens=4, return_full_text=False) == sequel
assert "".join(client.text_generation("Once", max_new_tokens=4, stream=True)) == sequel
assert client.text_generation(
    "Once", details=True, return_full_text=False, grammar={"type": "regex", "value": "[0-9]"}
).generated_text.isdigit()
parts = client.chat_completion(messages, max_tokens=4, temperature=0, stream=True)
assert "".join(part.choices[0].delta.content or "" for part in parts) == answer
reply = client.chat_completion(messages, tools=tools, tool_choice={"type": "function", "function": {"name": "signal"}})
assert Signal(**json.loads(reply.choices[0].message.tool_calls[0].function.arguments))
assert client.health_check() and client.get_endpoint_info()["model_id"] == "m"
