"""What a rehearsal does not reach: time limits, faults, and output that only a real GPU gives. Needs no torch.

Run from bench/: python -m unittest gpu.tests
"""

import os
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

from . import oracle, sanitizer, steps, targets
from .jobs import Job, Outcome, Skipped, run_in_turn
from .replies import Reply

DOCTOR = "cuda 0: NVIDIA H100, 80000 MiB free\n  Bf16, Default\n    ok     matmul: error 1e-3, bound 8e-3\n"
BENCH = """llama-3.1-8b on NVIDIA H100
sequences 1   new 2048 context 2048:     50.00 ms,   40960 tokens/s; floor 40.00 ms (80%)
sequences 1   new 1    context 1024:      5.50 ms,     182 tokens/s; floor 5.00 ms (91%)
    with top_k 40 and top_p 0.9      5.61 ms
    with top_p 0.9 alone      5.70 ms
sequences 32  new 1    context 1024:      7.00 ms,    4571 tokens/s; floor 6.40 ms (91%)
    with top_k 40 and top_p 0.9  7.70 ms
sequences 256 new 1    context 1024: not run: its KV does not fit in memory
"""


def passes() -> Outcome:
    return Outcome("passed", "")


class Jobs(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def statuses(self, *jobs: Job) -> dict[str, str]:
        outcomes: dict[str, Outcome] = {}
        run_in_turn(jobs, 60, self.folder, outcomes.__setitem__)
        return {name: outcome.status for name, outcome in outcomes.items()}

    def test_a_time_limit_kills_even_a_child_that_has_left_the_group(self) -> None:
        def hangs() -> Outcome:
            with subprocess.Popen(["sleep", "60"], start_new_session=True) as child:
                (self.folder / "child").write_text(str(child.pid))
            return passes()

        statuses = self.statuses(Job("slow", {"hangs": hangs, "after": passes}, 1), Job("next", {"next": passes}, 30))
        self.assertEqual(statuses, {"hangs": "failed", "after": "skipped", "next": "passed"})
        # Nobody may have reaped it yet, but a dead process has no command line.
        command = Path("/proc", (self.folder / "child").read_text(), "cmdline")
        self.assertFalse(command.exists() and command.read_bytes())

    def test_an_exception_or_a_crash_fails_only_its_own_check(self) -> None:
        def raises() -> Outcome:
            raise KeyError

        def crashes() -> Outcome:
            os.kill(os.getpid(), signal.SIGKILL)
            return passes()

        statuses = self.statuses(Job("job", {"raises": raises, "passes": passes, "crashes": crashes}, 30))
        self.assertEqual(statuses, {"raises": "failed", "passes": "passed", "crashes": "failed"})


class Sanitizer(unittest.TestCase):
    def status(self, exit_status: int, program: str, *lines: str) -> str:
        output = "========= COMPUTE-SANITIZER\n" + program + "".join(f"========= {line}\n" for line in lines)
        return sanitizer.judge("cuda", exit_status, output).status

    def test_a_clean_summary_passes_only_if_kernels_ran_and_agreed(self) -> None:
        for summary in ["ERROR SUMMARY: 0 errors", "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"]:
            self.assertEqual(self.status(0, DOCTOR, summary), "passed")
            self.assertEqual(self.status(0, "cuda: none: no driver\n", summary), "failed")
            self.assertEqual(self.status(1, DOCTOR, summary), "failed")

    def test_a_race_fails_unless_it_is_inside_the_vendors_kernel(self) -> None:
        def race(kernel: str) -> list[str]:
            return [
                f"Error: Race reported between Read access at {kernel}+0xac0",
                f"and Write access at {kernel}+0x2790",
            ]

        one = "RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"
        two = "RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)"
        self.assertEqual(self.status(0, DOCTOR, *race("nvjet_sm90_tst"), one), "passed")
        self.assertEqual(self.status(0, DOCTOR, *race("stream_8"), one), "failed")
        self.assertEqual(self.status(0, DOCTOR, *race("nvjet_sm90_tst"), two), "failed")
        self.assertEqual(self.status(0, DOCTOR, *race("nvjet_sm90_tst")), "failed")

    def test_anything_else_from_the_tool_is_no_pass(self) -> None:
        for lines in [
            [],
            ["ERROR SUMMARY: 10 errors"],
            ["RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"],
            ["Warning: Detected a failure to track a kernel launch.", "ERROR SUMMARY: 0 errors"],
        ]:
            self.assertEqual(self.status(0, DOCTOR, *lines), "failed")
        with self.assertRaises(Skipped):
            self.status(0, DOCTOR, "Error: Device not supported. Please refer to", "ERROR SUMMARY: 0 errors")


class Oracle(unittest.TestCase):
    def status(self, errors: list[float]) -> str:
        reply = Reply("bench", 256, [1], [], [])
        return oracle.judge([oracle.Position(reply, 0, error, 0.03) for error in errors]).status

    def test_one_wrong_position_among_thousands_fails(self) -> None:
        self.assertEqual(self.status([0.02] * 9000), "passed")
        self.assertEqual(self.status([0.02] * 9000 + [0.1]), "failed")
        self.assertEqual(self.status([0.02] * 9000 + [float("nan")]), "failed")


class Targets(unittest.TestCase):
    def test_ratios_come_from_the_lines_of_bench_and_the_rows_of_the_baseline(self) -> None:
        times = [(1, 1, 6.6), (32, 1, 7.0), (256, 1, 20.0), (1, 2048, 51.0)]
        rows = [{"seqs": sequences, "new": new, "ms": ms, "floor_ms": 1.0} for sequences, new, ms in times]
        outcomes = {
            "speed.bf16": Outcome("passed", "", figures=steps.read_bench(BENCH)),
            "speed.baseline": Outcome("passed", "", figures=steps.read_baseline(rows)),
            "doctor": passes(),
        }
        table = targets.targets(outcomes, ["doctor", "races.bits"], ["decode 1", "decode 32", "decode 256", "prefill"])
        expected = [("1 of 2", "incomplete"), ("1.200", "met"), ("1.000", "MISSED"), ("1.020", "met")]
        expected += [("1.020", "met"), ("1.100", "MISSED")]
        self.assertEqual([(row.measured, row.verdict) for row in table if row.verdict != "not measured"], expected)
