"""The measured steps beside each other, and beside the targets that they must meet on an H100 or H200."""

from collections.abc import Mapping
from dataclasses import dataclass

from .jobs import Outcome
from .steps import FORMATS, SAMPLERS

# How many times as fast, for the three sizes of batch and then the prefill.
OVER_PYTORCH = [1.10, 1.10, 1.05, 1.0]
FOUR_BITS_OVER_BF16 = [2.0, 1.5]
SAMPLING_OVERHEAD = 1.03


@dataclass(frozen=True)
class Target:
    what: str
    target: str
    measured: str
    verdict: str


def milliseconds(outcomes: Mapping[str, Outcome], run: str, figure: str) -> float | None:
    outcome = outcomes.get(f"speed.{run}")
    return outcome.figures.get(figure) if outcome else None


def ratio_target(what: str, above: float | None, below: float | None, bound: float, at_most: bool = False) -> Target:
    target = f"{'<=' if at_most else '>='} {bound:.2f}"
    if not above or not below:
        return Target(what, target, "-", "not measured")
    ratio = above / below
    met = ratio <= bound if at_most else ratio >= bound
    return Target(what, target, f"{ratio:.3f}", "met" if met else "MISSED")


def targets(outcomes: Mapping[str, Outcome], correctness_checks: list[str], steps: list[str]) -> list[Target]:
    statuses = [outcomes[name].status for name in correctness_checks if name in outcomes]
    passed, count = statuses.count("passed"), len(correctness_checks)
    verdict = "met" if passed == count else "incomplete"
    rows = [Target("stages 1 to 3", "all pass", f"{passed} of {count}", "MISSED" if "failed" in statuses else verdict)]

    for step, bound in zip(steps, OVER_PYTORCH, strict=True):
        theirs, ours = milliseconds(outcomes, "baseline", step), milliseconds(outcomes, "bf16", step)
        rows.append(ratio_target(f"BF16 {step}: speed over the PyTorch graph's", theirs, ours, bound))
    for step, bound in zip(steps, FOUR_BITS_OVER_BF16, strict=False):
        bf16, four_bits = milliseconds(outcomes, "bf16", step), milliseconds(outcomes, "q4_0", step)
        rows.append(ratio_target(f"4-bit {step}: speed over our BF16's", bf16, four_bits, bound))
    for step in steps[:-1]:
        sampled = milliseconds(outcomes, "bf16", f"{step}, top_k and top_p")
        greedy = milliseconds(outcomes, "bf16", step)
        what = f"top_k and top_p, {step}: time over greedy's"
        rows.append(ratio_target(what, sampled, greedy, SAMPLING_OVERHEAD, at_most=True))
    return rows


def step_table(outcomes: Mapping[str, Outcome], steps: list[str]) -> list[list[str]]:
    def cell(run: str, figure: str) -> str:
        time, floor = milliseconds(outcomes, run, figure), milliseconds(outcomes, run, f"{figure}, floor")
        if time is None:
            return "-"
        return f"{time:.2f}" if floor is None else f"{time:.2f} ({floor:.2f})"

    rows = [["ms a step (floor)", *steps]]
    rows += [[run, *(cell(run, step) for step in steps)] for run in ["baseline", *FORMATS]]
    rows += [[f"bf16, {name}", *(cell("bf16", f"{step}, {name}") for step in steps)] for name in SAMPLERS]
    return rows
