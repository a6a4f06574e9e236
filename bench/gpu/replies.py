"""Has a server generate with logprobs, for the oracle to score."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from serving import Json, Server

from .checkpoints import random_prompts, token_id
from .jobs import Failed
from .sizes import Wave

TOP_LOGPROBS = 8


@dataclass(frozen=True)
class Reply:
    model: str
    # The number of prompts that were sent at once.
    concurrency: int
    prompt: list[int]
    # For each output position: the token that was drawn, then the likeliest tokens in order.
    tokens: list[list[int]]
    logprobs: list[list[float]]

    @property
    def output(self) -> list[int]:
        return [candidates[0] for candidates in self.tokens]


def read_choice(choice: Json, request: Json, prompt: list[int], concurrency: int) -> Reply:
    columns = choice["logprobs"]
    where = f"after a prompt of {len(prompt)} tokens, among {concurrency} at once"
    if len(columns["tokens"]) != request["max_tokens"]:
        raise Failed(f"{len(columns['tokens'])} tokens came, not {request['max_tokens']}, {where}")
    allowed = 1 if request["temperature"] == 0 else request.get("top_k")

    tokens, logprobs = [], []
    for drawn, logprob, top in zip(columns["tokens"], columns["token_logprobs"], columns["top_logprobs"], strict=True):
        likeliest = sorted(top.items(), key=lambda entry: -entry[1])[:TOP_LOGPROBS]
        if len(likeliest) < TOP_LOGPROBS:
            raise Failed(f"{len(likeliest)} top logprobs came, not {TOP_LOGPROBS}, {where}")
        if allowed and logprob < likeliest[allowed - 1][1]:
            raise Failed(f"a token was drawn that is not among the {allowed} likeliest, {where}")
        tokens.append([token_id(drawn), *(token_id(text) for text, _ in likeliest)])
        logprobs.append([logprob, *(value for _, value in likeliest)])
    return Reply(request["model"], concurrency, prompt, tokens, logprobs)


def generate(server: Server, config: Json, waves: list[Wave], output_tokens: int, models: list[str]) -> list[Reply]:
    """Shares each wave's prompts among the models.

    A model's prompts go in one request. Requests of their own would arrive so far apart that the first
    could end before the last began.
    """

    def complete(wave: Wave, model: str, prompts: list[list[int]]) -> list[Reply]:
        request = {**wave.sampling, "model": model, "max_tokens": output_tokens, "logprobs": TOP_LOGPROBS}
        choices = server.post("/v1/completions", {**request, "prompt": prompts})["choices"]
        choices.sort(key=lambda choice: choice["index"])
        pairs = zip(choices, prompts, strict=True)
        return [read_choice(choice, request, prompt, len(wave.lengths)) for choice, prompt in pairs]

    replies = []
    with ThreadPoolExecutor(len(models)) as senders:
        for seed, wave in enumerate(waves):
            prompts = random_prompts(config, wave.lengths, seed)
            sent = [
                senders.submit(complete, wave, model, prompts[first :: len(models)])
                for first, model in enumerate(models[: len(prompts)])
            ]
            for request in sent:
                replies += request.result()
    return replies
