"""Stage 4, second half, and stage 5: throughput over HTTP, on the device and on the CPU."""

import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from serving import Json, Server

from .checkpoints import ensure_model, random_prompts, write_adapter
from .jobs import Job, Outcome, Skipped
from .machine import Machine
from .sizes import GREEDY, TOP_K_AND_P, Load
from .streams import measure

ADAPTERS = [f"adapter{number}" for number in range(8)]
CPU_THREADS = [2, 8, 16]
CPU_FORMATS = {"bf16": [], "q4_0": ["--quantize", "q4_0"]}
BUSY_CLIENT = 0.8


class Measurements:
    """Times one server, and collects the rates."""

    def __init__(self, server: Server, config: Json) -> None:
        self.server = server
        self.config = config
        self.texts: list[str] = []
        self.rates: dict[str, float] = {}
        self.client_load = 0.0

    def prefill(self, lengths: list[int], seed: int) -> None:
        prompts = random_prompts(self.config, lengths, seed)
        start = time.perf_counter()
        self.server.post("/v1/completions", {**GREEDY, "prompt": prompts, "max_tokens": 1})
        self.rates["prefill"] = sum(lengths) / (time.perf_counter() - start)
        self.texts.append(f"prefill {self.rates['prefill']:,.0f} tokens/s")

    def warm_up(self, prompt_tokens: int, models: Sequence[str] = ("bench",)) -> None:
        """The first step of a size loads the library's kernels."""
        [prompt] = random_prompts(self.config, [prompt_tokens], seed=0)
        for model in models:
            self.server.post("/v1/completions", {**GREEDY, "model": model, "prompt": prompt, "max_tokens": 2})

    def decode(self, name: str, load: Load, seed: int, sampling: Json, models: Sequence[str] = ("bench",)) -> None:
        prompts = random_prompts(self.config, [load.prompt_tokens] * load.streams, seed)
        requests = [
            {**sampling, "model": models[index % len(models)], "prompt": prompt, "seed": index}
            for index, prompt in enumerate(prompts)
        ]
        throughput = measure(self.server, requests, load.output_tokens)
        self.rates[name] = throughput.tokens_per_second
        self.texts.append(f"{name} {throughput}")
        self.client_load = max(self.client_load, throughput.client_load)

    def outcome(self, warnings: list[str]) -> Outcome:
        summary = "; ".join(self.texts + warnings[:1])
        if self.client_load > BUSY_CLIENT:
            summary += "; the client may have been the limit"
        details = [f"the client used at most {self.client_load:.0%} of a core", *warnings]
        return Outcome("passed", summary, details, self.rates)


def model(machine: Machine, name: str) -> tuple[Path, Json]:
    config = {"dense": machine.sizes.dense, "experts": machine.sizes.experts, "cpu": machine.sizes.cpu_model}[name]
    return ensure_model(machine.models / name, config), config


def kv_tokens(loads: list[Load], prefill_tokens: int = 0) -> int:
    """Enough that no stream is preempted, and no prompt leaves the cache before it is sent again."""
    needed = max(load.streams * (load.prompt_tokens + 2 * load.output_tokens + 32) for load in loads)
    return needed + 2 * prefill_tokens


def many_streams(machine: Machine) -> Outcome:
    folder, config = model(machine, "dense")
    load = machine.sizes.dense_load
    with machine.serve("speed.streams", folder, kv_tokens([load])) as server:
        measured = Measurements(server, config)
        measured.warm_up(load.prompt_tokens)
        # The same seed: the streams find their prompts in the cache, and so all start at once.
        measured.prefill([load.prompt_tokens] * load.streams, seed=1)
        measured.decode(f"{load.streams} greedy", load, 1, GREEDY)
        measured.decode(f"{load.streams} sampled", load, 1, TOP_K_AND_P)
    return measured.outcome(machine.warnings("speed.streams"))


def adapters(machine: Machine) -> Outcome:
    folder, config = model(machine, "dense")
    loads = machine.sizes.adapter_loads
    # The engine keeps a copy for each name, so one folder costs what eight would.
    adapter = write_adapter(machine.models / "adapter", config)
    flags = [f"--lora={name}={adapter}" for name in ADAPTERS]
    with machine.serve("speed.adapters", folder, kv_tokens(loads), *flags) as server:
        measured = Measurements(server, config)
        measured.warm_up(loads[0].prompt_tokens, ["bench", ADAPTERS[0]])
        for seed, load in enumerate(loads, 1):
            measured.decode(f"{load.streams} on the base", load, seed, GREEDY)
            measured.decode(f"{load.streams} on {len(ADAPTERS)} adapters", load, seed, GREEDY, ADAPTERS)
    return measured.outcome(machine.warnings("speed.adapters"))


def experts(machine: Machine) -> Outcome:
    folder, config = model(machine, "experts")
    loads, prefill_tokens = machine.sizes.expert_loads, machine.sizes.expert_prefill_tokens
    with machine.serve("speed.experts", folder, kv_tokens(loads, prefill_tokens)) as server:
        measured = Measurements(server, config)
        measured.texts.append(f"{config['num_hidden_layers']} layers")
        measured.warm_up(prefill_tokens)
        measured.prefill([prefill_tokens] * 4, seed=1)
        for seed, load in enumerate(loads, 2):
            # Greedy streams of a random model can fall into the same few tokens, and so the same few experts.
            measured.decode(f"decode {load.streams}", load, seed, TOP_K_AND_P)
    return measured.outcome(machine.warnings("speed.experts"))


def wait_until_idle(server: Server) -> None:
    """The CPU engine repacks its weights in the background, and is slower until it has."""
    while True:
        before = server.processor_seconds()
        time.sleep(0.25)
        if server.processor_seconds() - before < 0.03:
            return


def on_cpu(machine: Machine, check: str, threads: int, flags: list[str]) -> Outcome:
    cores = len(os.sched_getaffinity(0))
    if threads > cores:
        raise Skipped(f"this machine has {cores} cores")
    folder, config = model(machine, "cpu")
    loads, prefill_tokens = machine.sizes.cpu_loads, machine.sizes.cpu_prefill_tokens
    pool = kv_tokens(loads, prefill_tokens)
    with machine.serve(check, folder, pool, "--threads", str(threads), *flags, device="cpu") as server:
        measured = Measurements(server, config)
        measured.warm_up(1)
        wait_until_idle(server)
        measured.prefill([prefill_tokens], seed=1)
        for seed, load in enumerate(loads, 2):
            measured.decode(f"decode {load.streams}", load, seed, GREEDY)
    return measured.outcome(machine.warnings(check))


def write_models(machine: Machine, names: list[str]) -> Outcome:
    for name in names:
        model(machine, name)
    return Outcome("passed", "wrote " + ", ".join(names))


# Which model each check serves.
MODELS = {"speed.streams": "dense", "speed.adapters": "dense", "speed.experts": "experts", "cpu.": "cpu"}


def device_jobs(machine: Machine) -> list[Job]:
    checks = {"speed.streams": many_streams, "speed.adapters": adapters, "speed.experts": experts}
    return [Job(name, {name: partial(check, machine)}, 70) for name, check in checks.items()]


def cpu_jobs(machine: Machine) -> list[Job]:
    result = []
    # The quickest first, in case the stage runs out of time.
    for threads in reversed(CPU_THREADS):
        for name, flags in CPU_FORMATS.items():
            check = f"cpu.threads_{threads}.{name}"
            result.append(Job(check, {check: partial(on_cpu, machine, check, threads, flags)}, 35))
    return result
