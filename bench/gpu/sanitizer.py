"""Stage 3, second half: `roundhouse doctor --quick`, which launches every kernel, under compute-sanitizer."""

import re
import shutil
from functools import partial

from . import doctor
from .jobs import Job, Outcome, Skipped
from .machine import Machine

# Each has its own range of ports, since they start at the same moment.
TOOLS = {"memcheck": 49_152, "racecheck": 49_252, "synccheck": 49_352}
# Parts of the names of cuBLASLt's kernels. memcheck keeps them, since they read the buffers that we give them.
VENDOR_KERNELS = ["nvjet", "cutlass", "cublas", "xmma"]
PREFIX = "========="
CLEAN_SUMMARY = re.compile(r"ERROR SUMMARY: 0 errors")


def flags(tool: str) -> list[str]:
    result = ["--tool", tool, "--port", str(TOOLS[tool]), "--launch-timeout", "120", "--show-backtrace", "device"]
    if tool == "racecheck":
        # With one of cuBLASLt's kernels left out, racecheck 13.0 makes it fault, also in a plain PyTorch program.
        # So it checks them all, and `without_vendor_races` drops what it says of those.
        return [*result, "--print-limit", "0"]
    result += ["--print-limit", "20", "--error-exitcode", "99"]
    if tool == "memcheck":
        # We check every call's status ourselves, and cuBLASLt makes calls that it expects to fail.
        return [*result, "--report-api-errors", "no"]
    for name in VENDOR_KERNELS:
        result += ["--kernel-name-exclude", f"kns={name}"]
    return result


def without_vendor_races(said: list[str]) -> list[str]:
    """Drops the races inside cuBLASLt's kernels, and a summary that counts only those."""
    of_vendor = [line for line in said if " access at " in line and any(name in line for name in VENDOR_KERNELS)]
    races = sum("Race reported" in line for line in of_vendor)
    return [
        line for line in said if line not in of_vendor and not line.startswith(f"RACECHECK SUMMARY: {races} hazard")
    ]


def judge(device: str, status: int, output: str) -> Outcome:
    """A pass needs the tool's clean summary, no other word from it, and doctor's word that kernels ran."""
    said = [line.split(PREFIX, 1)[1].strip() for line in output.splitlines() if PREFIX in line]
    said = [line for line in said if line not in ("", "COMPUTE-SANITIZER")]
    if any("Device not supported" in line for line in said):
        raise Skipped("compute-sanitizer does not support this device")
    complaints = [line for line in without_vendor_races(said) if not CLEAN_SUMMARY.fullmatch(line)]
    if complaints:
        return Outcome("failed", f"{said[-1]}; first: {complaints[0]}", said)
    if not said or "SUMMARY" not in said[-1]:
        return Outcome("failed", f"compute-sanitizer printed no summary; exit status {status}")
    outcome = doctor.judge(device, status, output)
    outcome.summary = f"{said[-1]}; {outcome.summary}"
    return outcome


def check(machine: Machine, tool: str) -> Outcome:
    if not machine.has_real_gpu:
        raise Skipped("compute-sanitizer needs a real GPU")
    program = shutil.which("compute-sanitizer")
    if program is None:
        raise Skipped("compute-sanitizer is not on PATH")
    command = machine.command("doctor", "--quick", "--device", machine.device, under=[program, *flags(tool)])
    return judge(machine.device, *machine.run(f"races.{tool}", command))


def jobs(machine: Machine, limit_seconds: float) -> list[Job]:
    return [Job(f"races.{tool}", {f"races.{tool}": partial(check, machine, tool)}, limit_seconds) for tool in TOOLS]
