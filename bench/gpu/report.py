"""Collects outcomes, and writes report.txt, report.json and log.txt again after each, so that a kill loses nothing."""

import json
import time
from dataclasses import asdict, astuple
from pathlib import Path

from .jobs import Outcome
from .machine import Machine
from .steps import step_names
from .targets import Target, step_table, targets

SUMMARY_CHARACTERS = 7900
LOG_BYTES_EACH = 200_000
LOG_LINES_OF_A_FAILURE = 12


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def line(name: str, outcome: Outcome) -> str:
    status = "FAILED" if outcome.status == "failed" else outcome.status
    return f"{status:<7} {name} ({outcome.seconds:.0f} s): {' '.join(outcome.summary.split())}"


def read_log(path: Path) -> str:
    data = path.read_bytes()
    if len(data) > LOG_BYTES_EACH:
        data = data[: LOG_BYTES_EACH // 2] + b"\n[...]\n" + data[-LOG_BYTES_EACH // 2 :]
    return data.decode(errors="replace")


class Report:
    def __init__(self, folder: Path, machine: Machine, heading: list[str], checks: list[str], correctness: list[str]):
        """`checks` are those that will run. `correctness` has all of stages 1 to 3, chosen or not."""
        self.folder = folder
        self.machine = machine
        self.heading = heading
        self.checks = checks
        self.correctness = correctness
        self.outcomes: dict[str, Outcome] = {}
        self.start = time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)

    def record(self, name: str, outcome: Outcome) -> None:
        log = self.machine.log_of(name)
        if outcome.status == "failed" and log.exists():
            outcome.details += [f"log: {text}" for text in read_log(log).splitlines()[-LOG_LINES_OF_A_FAILURE:]]
        if name in self.checks:
            self.outcomes[name] = outcome
        else:
            # Work that was only done ahead of time: its check does it again if it has failed.
            log.write_text("\n".join([line(name, outcome), *outcome.details, ""]))
        print(f"[{time.monotonic() - self.start:3.0f} s] {line(name, outcome)[:120]}", flush=True)
        self.write()

    def all_outcomes(self) -> dict[str, Outcome]:
        unfinished = Outcome("failed", "the run ended before this check did")
        return {name: self.outcomes.get(name, unfinished) for name in self.checks}

    @property
    def failed(self) -> bool:
        return any(outcome.status == "failed" for outcome in self.all_outcomes().values())

    def targets(self) -> list[Target]:
        return targets(self.outcomes, self.correctness, step_names(self.machine))

    def summary(self) -> str:
        outcomes = self.all_outcomes()
        statuses = [outcome.status for outcome in outcomes.values()]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
        ending = [
            "",
            *table(step_table(self.outcomes, step_names(self.machine))),
            "",
            *table([["what", "target", "measured", ""], *(list(astuple(target)) for target in self.targets())]),
            "",
            f"{counts}, in {time.monotonic() - self.start:.0f} s",
        ]
        lines = [line(name, outcome) for name, outcome in outcomes.items()]
        room = SUMMARY_CHARACTERS - len("\n".join([*self.heading, "", *ending]))
        width = 400
        while width > 40 and sum(len(text[:width]) + 1 for text in lines) > room:
            width -= 10
        return "\n".join([*self.heading, "", *(text[:width] for text in lines), *ending])

    def write(self) -> None:
        outcomes = self.all_outcomes()
        text = [self.summary()]
        for name, outcome in outcomes.items():
            text += ["", line(name, outcome), *(f"    {detail}" for detail in outcome.details)]
        data = {
            "heading": self.heading,
            "checks": {name: asdict(outcome) for name, outcome in outcomes.items()},
            "targets": [asdict(target) for target in self.targets()],
        }
        logs = [f"===== {path.stem}\n{read_log(path)}" for path in sorted(self.machine.logs.glob("*.log"))]
        self.replace("report.txt", "\n".join(text))
        self.replace("report.json", json.dumps(data, indent=1))
        self.replace("log.txt", "\n".join(log for log in logs if log.count("\n") > 1))

    def replace(self, name: str, text: str) -> None:
        partial = self.folder / f"{name}.partial"
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(self.folder / name)
