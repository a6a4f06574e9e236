"""One row for each feature and size: our figure, a peer's for the same request, and the gap between them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    # In milliseconds. Less is better.
    ours: float
    peer: float | None

    @property
    def gap(self) -> float:
        return self.ours / self.peer if self.peer else 0.0


def print_table(title: str, peer: str, rows: list[Row]) -> None:
    """The worst gap comes first."""
    print(f"\n| {title} | Roundhouse | {peer} | ours over the peer's |\n|---|---|---|---|")
    for row in sorted(rows, key=lambda row: -row.gap):
        compared = f"{row.peer:.3f} | {row.gap:.2f}" if row.peer else " | "
        print(f"| {row.name} | {row.ours:.3f} | {compared} |", flush=True)
