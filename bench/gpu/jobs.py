"""Runs checks in child processes, under time limits, so that no crash or hang stops a later check.

Children are forked, so the parent must never start a thread or import torch.
"""

import json
import os
import signal
import sys
import time
import traceback
import urllib.error
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

Status = Literal["passed", "failed", "skipped"]
EXIT_WAIT_SECONDS = 3


@dataclass
class Outcome:
    status: Status
    summary: str
    details: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0


class Failed(Exception):
    """A check found a fault, which the message describes."""


class Skipped(Exception):
    """A check cannot run on this machine, for the reason in the message."""


Check = Callable[[], Outcome]


@dataclass(frozen=True)
class Job:
    """Checks that run one after another in one process, and may share what they load."""

    name: str
    checks: dict[str, Check]
    limit_seconds: float


def attempt(check: Check) -> Outcome:
    start = time.monotonic()
    try:
        outcome = check()
    except Skipped as reason:
        outcome = Outcome("skipped", str(reason))
    except Failed as fault:
        outcome = Outcome("failed", str(fault))
    except urllib.error.HTTPError as error:
        outcome = Outcome("failed", f"HTTP {error.code}: {error.read().decode(errors='replace')}")
    except (Exception, SystemExit) as error:  # noqa: BLE001 (whatever it is, the next check must run)
        outcome = Outcome("failed", f"{type(error).__name__}: {error}", traceback.format_exc().splitlines())
    outcome.seconds = time.monotonic() - start
    return outcome


def living_processes(leader: int) -> set[int]:
    """Those in the leader's process group, and their descendants, which may have left it."""
    parents, found = {}, set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            state, parent, group = path.read_text().rsplit(")", 1)[1].split()[:3]
            if state != "Z":
                pid = int(path.parent.name)
                parents[pid] = int(parent)
                if int(group) == leader:
                    found.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found


class RunningJob:
    def __init__(self, job: Job, limit_seconds: float, logs: Path) -> None:
        self.limit_seconds = limit_seconds
        self.unreported = list(job.checks)
        self.outcomes = logs / f"{job.name}.jsonl"
        self.outcomes.touch()
        self.lines_read = 0
        self.started = self.last_report = time.monotonic()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            self.run_in_child(job, logs / f"{job.name}.python.log")
        os.setpgid(self.pid, self.pid)

    def run_in_child(self, job: Job, log: Path) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            with log.open("a") as output, self.outcomes.open("a") as outcomes:
                os.dup2(output.fileno(), sys.stdout.fileno())
                os.dup2(output.fileno(), sys.stderr.fileno())
                for check in job.checks.values():
                    print(json.dumps(asdict(attempt(check))), file=outcomes, flush=True)
                    sys.stdout.flush()
        finally:
            # The parent's clean-up must not run here too.
            os._exit(0)

    def poll(self) -> Iterator[tuple[str, Outcome]]:
        """What has become known since the last call."""
        # WNOWAIT keeps the id from being reused before `stop` has signalled its group.
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for line in self.outcomes.read_text().split("\n")[self.lines_read : -1]:
            self.lines_read += 1
            self.last_report = time.monotonic()
            yield self.unreported.pop(0), Outcome(**json.loads(line))

        if ended:
            cause = f"its process died with status {ended.si_status}"
        elif time.monotonic() - self.started > self.limit_seconds:
            cause = f"stopped at the time limit of {self.limit_seconds:.0f} s"
        else:
            return
        if self.unreported:
            yield self.unreported.pop(0), Outcome("failed", cause, seconds=time.monotonic() - self.last_report)
        while self.unreported:
            yield self.unreported.pop(0), Outcome("skipped", f"not reached: {cause}")

    def stop(self) -> None:
        """Also waits for the processes to go, since they hold GPU memory until then."""
        processes = living_processes(self.pid)
        for pid in [-self.pid, *processes]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + EXIT_WAIT_SECONDS
        while living_processes(self.pid) and time.monotonic() < deadline:
            time.sleep(0.02)
        os.waitpid(self.pid, os.WNOHANG)


def run_together(jobs: Sequence[Job], limit_seconds: float, logs: Path, record: Callable[[str, Outcome], None]) -> None:
    running: list[RunningJob] = []
    try:
        for job in jobs:
            running.append(RunningJob(job, min(job.limit_seconds, limit_seconds), logs))
        while running:
            time.sleep(0.1)
            for process in list(running):
                for name, outcome in process.poll():
                    record(name, outcome)
                if not process.unreported:
                    running.remove(process)
                    process.stop()
    finally:
        for process in running:
            process.stop()


def run_in_turn(jobs: Sequence[Job], limit_seconds: float, logs: Path, record: Callable[[str, Outcome], None]) -> None:
    deadline = time.monotonic() + limit_seconds
    for job in jobs:
        left = deadline - time.monotonic()
        if left > 0:
            run_together([job], left, logs, record)
        else:
            for name in job.checks:
                record(name, Outcome("failed", f"not started: the stage's {limit_seconds:.0f} s were used up"))
