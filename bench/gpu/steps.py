"""Stage 4, first half: the time of one step, from `roundhouse bench` and from the PyTorch baseline."""

import importlib
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

from serving import Json

from .jobs import Failed, Job, Outcome, Skipped
from .machine import Machine

FORMATS = {
    "bf16": [],
    "q4_0": ["--quantize", "q4_0"],
    "fp8": ["--quantize", "fp8"],
    "kv_q8": ["--kv-cache-type", "q8"],
}
STEP = re.compile(r"sequences (\d+) +new (\d+) +context \d+: +([\d.]+) ms,.*floor ([\d.]+) ms")
SAMPLERS = {
    "top_k and top_p": re.compile(r" +with top_k \d+ and top_p [\d.]+ +([\d.]+) ms"),
    "top_p": re.compile(r" +with top_p [\d.]+ alone +([\d.]+) ms"),
}


def step_name(sequences: int, new_tokens: int) -> str:
    return f"decode {sequences}" if new_tokens == 1 else "prefill"


def step_names(machine: Machine) -> list[str]:
    return [*(step_name(sequences, 1) for sequences in machine.sizes.bench_batches), "prefill"]


def read_bench(output: str) -> dict[str, float]:
    """Milliseconds, by names such as `decode 32`, `decode 32, floor` and `decode 32, top_p`."""
    figures, step = {}, ""
    for line in output.splitlines():
        if found := STEP.match(line):
            step = step_name(int(found[1]), int(found[2]))
            figures[step], figures[f"{step}, floor"] = float(found[3]), float(found[4])
        for sampler, pattern in SAMPLERS.items():
            if found := pattern.match(line):
                figures[f"{step}, {sampler}"] = float(found[1])
    return figures


def read_baseline(rows: list[Json]) -> dict[str, float]:
    figures = {}
    for row in rows:
        step = step_name(row["seqs"], row["new"])
        figures[step], figures[f"{step}, floor"] = row["ms"], row["floor_ms"]
    return figures


def judge(machine: Machine, status: int, output: str, figures: dict[str, float]) -> Outcome:
    lines = output.splitlines()
    missing = [step for step in step_names(machine) if step not in figures]
    if status != 0 or missing:
        return Outcome("failed", f"exit status {status}; no time for {missing}; {lines[-1:]}", [], figures)
    summary = ", ".join(f"{step} {figures[step]:.2f} ms" for step in step_names(machine))
    warnings = [line for line in lines if " WARN " in line]
    return Outcome("passed", "; ".join([summary, *warnings[:1]]), lines, figures)


def bench(machine: Machine, name: str, detail: bool) -> Outcome:
    if name == "fp8" and machine.device == "cpu":
        raise Skipped("the CPU has no FP8")
    flags = ["--device", machine.device, *FORMATS[name], *(["--detail"] if detail else [])]
    # A line of the log could land in the middle of a step's line.
    command = machine.command("--log", "warn", "bench", machine.sizes.bench_shape, *flags)
    status, output = machine.run(f"speed.{name}", command)
    return judge(machine, status, output, read_bench(output))


def prepare_baseline(machine: Machine, script: Path) -> Path:
    """Returns the folder of torch.compile's cache."""
    if not script.is_file():
        raise Skipped(f"{script} does not exist")
    if not machine.has_real_gpu:
        raise Skipped("the baseline needs a real GPU")
    cache = machine.caches / "inductor"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    return cache


def compile_baseline(machine: Machine, script: Path) -> Outcome:
    """Fills torch.compile's cache by running the baseline's steps over two layers, which take little memory."""
    prepare_baseline(machine, script)
    import torch

    sys.path.insert(0, str(script.parent))
    baseline = importlib.import_module(script.stem)
    # As in its `main`: the settings are part of the cache's key.
    torch._dynamo.config.recompile_limit = 64
    shape = baseline.SHAPES[machine.sizes.bench_shape]
    with torch.inference_mode():
        layer, head = baseline.random_layer(shape), baseline.rand(shape.vocab, shape.hidden)
        for step in baseline.STEPS:
            baseline.step_ms(shape, [layer, layer], head, *step)
            torch.cuda.empty_cache()
    return Outcome("passed", "compiled")


def baseline(machine: Machine, script: Path) -> Outcome:
    # Kernels that were tuned while other work shared the GPU would make the baseline look slow.
    for choice in prepare_baseline(machine, script).rglob("*.best_config"):
        choice.unlink()
    rows = machine.caches / "baseline.json"
    command = [sys.executable, str(script), "--json", str(rows), machine.sizes.bench_shape]
    status, output = machine.run("speed.baseline", command)
    if not rows.exists():
        raise Failed(f"exit status {status}; {output.splitlines()[-1:]}")
    return judge(machine, status, output, read_baseline(json.loads(rows.read_text())))


def jobs(machine: Machine, script: Path, detail: bool) -> list[Job]:
    limit = 90 if detail else 50
    result = [Job(f"speed.{name}", {f"speed.{name}": partial(bench, machine, name, detail)}, limit) for name in FORMATS]
    # Those that the targets need come first, in case the stage runs out of time.
    result.insert(2, Job("speed.baseline", {"speed.baseline": partial(baseline, machine, script)}, 120))
    return result
