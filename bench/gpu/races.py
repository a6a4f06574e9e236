"""Stage 3, first half: a seeded request gives the same bits each time, with graphs and early start on or off."""

from collections import defaultdict
from functools import partial

from serving import Json

from .checkpoints import ensure_model, random_prompts
from .jobs import Failed, Job, Outcome
from .machine import Machine
from .sizes import TOP_K_AND_P

CHECK = "races.bits"
VARIANTS = [[], ["--no-graphs"], ["--no-early-start"], ["--no-graphs", "--no-early-start"]]
GRAPHS_GIVEN_UP = "each kernel is launched on its own"
# Less than a block of KV, so that the prefix cache never serves it.
SHORT_PROMPT_TOKENS = 11


def first_difference(expected: Json, got: Json) -> str | None:
    """JSON has the shortest decimal that names a float, so equal numbers are equal bits."""
    for position in range(len(expected["tokens"])):
        for column in ["tokens", "token_logprobs", "top_logprobs"]:
            if expected[column][position] != got[column][position]:
                return f"at token {position}, {column} is {got[column][position]}, not {expected[column][position]}"
    return None


def check(machine: Machine) -> Outcome:
    sizes = machine.sizes
    model = ensure_model(machine.models / "races", sizes.race_model)
    prompts = random_prompts(sizes.race_model, [SHORT_PROMPT_TOKENS, sizes.race_prompt_tokens], seed=1)
    request = {**TOP_K_AND_P, "max_tokens": sizes.race_output_tokens, "logprobs": 5}

    # A prompt that is partly cached goes through other kernels, so it is compared only with its like.
    groups: dict[tuple[int, int], list[tuple[str, Json]]] = defaultdict(list)
    for flags in VARIANTS:
        variant = " ".join(flags) or "the default"
        with machine.serve(CHECK, model, 16_384, *flags) as server:
            for prompt in prompts * sizes.race_repeats:
                reply = server.post("/v1/completions", {**request, "prompt": prompt})
                cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                groups[len(prompt), cached].append((variant, reply["choices"][0]["logprobs"]))
            reseeded = server.post("/v1/completions", {**request, "prompt": prompts[0], "seed": 2})
        if not first_difference(groups[SHORT_PROMPT_TOKENS, 0][0][1], reseeded["choices"][0]["logprobs"]):
            raise Failed("another seed gave the same reply, so equal replies would prove nothing")

    # A server warns if it has had to give up graphs, and then they have not been compared.
    faults = [line for line in machine.warnings(CHECK) if GRAPHS_GIVEN_UP in line]
    for (length, cached), replies in groups.items():
        case = f"a prompt of {length} tokens, {cached} of them cached"
        if len({variant for variant, _ in replies}) < len(VARIANTS):
            faults.append(f"{case}: not every server had this case")
        for variant, reply in replies[1:]:
            if difference := first_difference(replies[0][1], reply):
                faults.append(f"{case}, with {variant}: {difference}")
    if faults:
        return Outcome("failed", faults[0], faults[1:])
    count = sum(len(replies) for replies in groups.values())
    return Outcome("passed", f"the same bits in {count} replies to {len(groups)} cases, from {len(VARIANTS)} servers")


def jobs(machine: Machine, limit_seconds: float) -> list[Job]:
    return [Job(CHECK, {CHECK: partial(check, machine)}, limit_seconds)]
