"""Drives a server of SmolLM2, at the URL given, with OpenAI's own client."""

import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1], api_key="unused", max_retries=0)
(model,) = [model.id for model in client.models.list()]
assert client.models.retrieve(model).id == "HuggingFaceTB/SmolLM2-135M-Instruct"

question = [{"role": "user", "content": "What is the capital of France?"}]
ask = {"model": model, "messages": question, "temperature": 0}
answer = "The capital of France is Paris."

whole = client.chat.completions.create(**ask, logprobs=True, top_logprobs=2)
assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (answer, "stop")
assert "".join(entry.token for entry in whole.choices[0].logprobs.content) == answer

with client.chat.completions.stream(**ask, n=2, stream_options={"include_usage": True}) as stream:
    streamed = stream.get_final_completion()
assert [choice.message.content for choice in streamed.choices] == [answer, answer]
usage = streamed.usage
assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens) == (37, 32, 16)

follow_up = [*question, whole.choices[0].message, {"role": "user", "content": "And of Italy?"}]
raw = client.chat.completions.with_raw_response.create(**{**ask, "messages": follow_up}, max_completion_tokens=12)
assert "Rome" in raw.parse().choices[0].message.content
assert "x-roundhouse-ignored" not in raw.headers

chunks = client.completions.create(model=model, prompt="1, 2, 3,", max_tokens=6, temperature=0, stream=True)
assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, 5,"

for change, kind, param in [
    ({"temperature": 3}, openai.BadRequestError, "temperature"),
    ({"model": "gpt"}, openai.NotFoundError, "model"),
]:
    try:
        client.chat.completions.create(**{**ask, **change})
    except kind as error:
        assert error.param == param
    else:
        raise AssertionError(f"{change} was accepted")
