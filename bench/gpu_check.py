#!/usr/bin/env python3
"""Proves and times the GPU path in one call of under ten minutes. Needs torch, transformers and peft, and no network.

  1 doctor   `roundhouse doctor`
  2 oracle   logprobs against transformers in float32, within twice transformers' own BF16 error
  3 races    the same bits with graphs and early start on and off; compute-sanitizer
  4 speed    `roundhouse bench` beside the PyTorch baseline; streams, adapters and experts over HTTP
  5 cpu      the CPU engine at 2, 8 and 16 threads

Stages 1 to 3 run at once, and need a GPU of 80 GB. Each measurement then has the machine to itself.
The exit status is 0 if no check failed. A missed speed target is reported, but is no failure.

To rehearse without a GPU: --small --device cpu, or --small --shim.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpu import doctor, oracle, races, sanitizer, steps, throughput
from gpu.jobs import Job, run_in_turn, run_together
from gpu.machine import Machine, build_shim, wheel_libraries
from gpu.report import Report
from gpu.sizes import FULL, SMALL
from serving import ROOT

STAGES = {"1": "doctor", "2": "oracle", "3": "races", "4": "speed", "5": "cpu"}
# Together they leave half a minute of the ten for starting and cleaning up.
CORRECTNESS_SECONDS = 220
SPEED_SECONDS = 280
CPU_SECONDS = 70
PREPARATION_SECONDS = 120
# What the models of a full run take, with some to spare.
MODELS_BYTES = 35 << 30


@dataclass(frozen=True)
class Phase:
    jobs: list[Job]
    limit_seconds: float
    concurrent: bool = False

    @property
    def checks(self) -> list[str]:
        return [name for job in self.jobs for name in job.checks]

    def only(self, selected: Callable[[str], bool]) -> "Phase":
        jobs = [
            replace(job, checks={name: job.checks[name] for name in job.checks if selected(name)}) for job in self.jobs
        ]
        return replace(self, jobs=[job for job in jobs if job.checks])


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--binary", type=Path, default=ROOT / "target/dist/roundhouse")
    add("--baseline", type=Path, default=ROOT.parent / "shared/bench/gpu_baseline.py", help="the PyTorch baseline")
    add("--out", type=Path, default=ROOT / "target/gpu-check", help="the folder for the report and the log")
    add("--stages", nargs="+", default=list(STAGES), metavar="NAME", help="such as 1, oracle.llama or 4.q4_0")
    add("--skip", nargs="+", default=[], metavar="NAME", help="stages or checks to leave out")
    add("--list", action="store_true", help="print the names of the chosen checks, and run none")
    add("--detail", action="store_true", help="have `roundhouse bench` time each kernel too")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--shim", action="store_true", help="build the stand-in for CUDA, and run on that")
    add("--small", action="store_true", help="tiny models and workloads, for a rehearsal")
    add("--time-scale", type=float, default=1.0, metavar="FACTOR", help="multiplies every time limit")
    add("--models", type=Path, metavar="FOLDER", help="where to write 33 GB for a while [/dev/shm, if it has room]")
    return parser


def is_part_of(check: str, pattern: str) -> bool:
    stage, *rest = pattern.split(".")
    parts = [STAGES.get(stage, stage), *rest]
    return check.split(".")[: len(parts)] == parts


def is_selected(options: argparse.Namespace, check: str) -> bool:
    wanted = any(is_part_of(check, pattern) for pattern in options.stages)
    return wanted and not any(is_part_of(check, pattern) for pattern in options.skip)


def all_phases(machine: Machine, options: argparse.Namespace) -> list[Phase]:
    correctness = doctor.jobs(machine, CORRECTNESS_SECONDS)
    correctness += oracle.jobs(machine, CORRECTNESS_SECONDS, partial(is_selected, options))
    correctness += races.jobs(machine, CORRECTNESS_SECONDS) + sanitizer.jobs(machine, CORRECTNESS_SECONDS)
    speed = steps.jobs(machine, options.baseline.resolve(), options.detail) + throughput.device_jobs(machine)
    return [
        Phase(correctness, CORRECTNESS_SECONDS, concurrent=True),
        Phase(speed, SPEED_SECONDS),
        Phase(throughput.cpu_jobs(machine), CPU_SECONDS),
    ]


def preparations(machine: Machine, options: argparse.Namespace, checks: list[str]) -> list[Job]:
    """What the measurements would otherwise have to wait for."""
    work = {}
    models = [model for start, model in throughput.MODELS.items() if any(name.startswith(start) for name in checks)]
    # If they might fill the disk, the oracle's models come first.
    if models and shutil.disk_usage(machine.models).free > MODELS_BYTES:
        work["prepare.models"] = partial(throughput.write_models, machine, list(dict.fromkeys(models)))
    if "speed.baseline" in checks:
        work["prepare.baseline"] = partial(steps.compile_baseline, machine, options.baseline.resolve())
    return [Job(name, {name: task}, PREPARATION_SECONDS) for name, task in work.items()]


def models_parent() -> Path | None:
    """Memory, where there is enough, since a disk may take minutes, and go on writing during a measurement."""
    memory = Path("/dev/shm")
    available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    fits = os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > MODELS_BYTES and available > 2 * MODELS_BYTES
    return memory if fits else None


def heading(machine: Machine) -> list[str]:
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t: ")
    lines = [f"{machine.binary} on {machine.device}; {len(os.sched_getaffinity(0))} cores of {processor}"]
    lines.append(f"models in {machine.models.parent}, with {shutil.disk_usage(machine.models).free >> 30} GiB free")
    if machine.has_real_gpu and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        lines += subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()[:1]
    if not machine.has_real_gpu or machine.sizes is SMALL:
        lines.append("A rehearsal: these figures say nothing about a GPU's speed.")
    return lines


def run(parser: argparse.ArgumentParser, options: argparse.Namespace, scratch: Path, models: Path) -> bool:
    machine = Machine(
        binary=options.binary.resolve(),
        device=options.device,
        on_shim=options.shim,
        libraries=[build_shim(scratch / "shim")] if options.shim else wheel_libraries(),
        sizes=SMALL if options.small else FULL,
        models=models,
        caches=scratch / "caches",
        logs=scratch / "logs",
    )
    machine.caches.mkdir()
    machine.logs.mkdir()
    everything = all_phases(machine, options)
    for pattern in options.stages + options.skip:
        if not any(is_part_of(check, pattern) for phase in everything for check in phase.checks):
            parser.error(f"no check is called `{pattern}`; --list prints their names")
    phases = [phase.only(partial(is_selected, options)) for phase in everything]
    checks = [check for phase in phases for check in phase.checks]
    if not checks:
        parser.error("--skip leaves nothing to run")
    if options.list:
        print("\n".join(checks))
        return True
    if not os.access(machine.binary, os.X_OK):
        parser.error(f"{machine.binary} is not an executable; build it, or name another with --binary")

    report = Report(options.out, machine, heading(machine), checks, everything[0].checks)
    try:
        for phase in phases:
            jobs = phase.jobs
            if phase.concurrent and jobs:
                jobs = jobs + preparations(machine, options, checks)
            jobs = [replace(job, limit_seconds=job.limit_seconds * options.time_scale) for job in jobs]
            run_jobs = run_together if phase.concurrent else run_in_turn
            run_jobs(jobs, phase.limit_seconds * options.time_scale, machine.logs, report.record)
    finally:
        report.write()
        print(f"\n{report.summary()}", flush=True)
    return not report.failed


def main() -> None:
    parser = arguments()
    options = parser.parse_args()
    if options.shim and options.device != "cuda":
        parser.error("--shim stands in for --device cuda")
    # So that the children are killed, and the report is written.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with (
        tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryDirectory(prefix="gpu-check-models-", dir=options.models or models_parent()) as models,
    ):
        succeeded = run(parser, options, Path(scratch), Path(models))
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
