"""Stage 1: `roundhouse doctor`."""

from .jobs import Job, Outcome
from .machine import Machine


def judge(device: str, status: int, output: str) -> Outcome:
    lines = [line.strip() for line in output.splitlines()]
    agreed = [line for line in lines if line.startswith("ok ")]
    faults = [line for line in lines if line.startswith(("FAILED", "error:"))]
    if status != 0 or faults:
        # With the titles, which say in which variant a comparison failed.
        rest = [line for line in output.splitlines() if line.strip() not in agreed]
        return Outcome("failed", f"exit status {status}; {len(agreed)} comparisons agree; {faults[:1]}", rest)
    devices = [line for line in lines if line.startswith(device) and ": none" not in line]
    if not devices or not agreed:
        return Outcome("failed", f"doctor checked nothing on {device}", lines)
    return Outcome("passed", f"{len(agreed)} comparisons agree on {devices[0]}")


def jobs(machine: Machine, limit_seconds: float) -> list[Job]:
    def check() -> Outcome:
        quick = [] if machine.has_real_gpu else ["--quick"]
        status, output = machine.run("doctor", machine.command("doctor", "--device", machine.device, *quick))
        return judge(machine.device, status, output)

    return [Job("doctor", {"doctor": check}, limit_seconds)]
