"""How often the search and the verdict are wrong, and how many photos a gain needs, on a simulated student.

python -m benchmarks.verdicts

It needs no model, and takes about seven minutes of one core. The seeds are fixed. tests/simulation.py has the student.
"""

import argparse
from statistics import fmean

from optimize.learning.paper import Paper
from optimize.learning.protocol import Method
from optimize.learning.search import Search
from optimize.selection.leaderboard import Candidate
from optimize.selection.verdict import Verdict
from pipelines.report.terminal import show_table
from tests.simulation import Truth, YesOrNo, simulate

TESTS = 5
"""Fresh test sets for each search. A search costs far more than a test."""
EQUAL = {10: 40, 40: 40, 100: 30, 200: 30}
"""For each number of photos, the number of searches."""
LOSING = {10: 6, 40: 6, 100: 5, 200: 4, 800: 2}
"""The same, where the clear rows lose."""
GAINS = {
    0.05: {40: 10, 100: 12, 200: 12, 400: 8, 800: 4, 1600: 2},
    0.1: {40: 10, 100: 12, 200: 12, 400: 6, 800: 2},
    0.2: {40: 10, 100: 10, 200: 6, 400: 2},
}
"""The same, for each true gain of rewriting."""


def runs(
    truth: Truth, photos: int, searches: int, method: Method, tests: int = TESTS
) -> tuple[list[Candidate], list[Verdict]]:
    found = [simulate(truth, photos, 1000 * photos + number, tests, method) for number in range(searches)]
    return [frozen for frozen, _ in found], [verdict for _, verdicts in found for verdict in verdicts]


def share(flags: list[bool]) -> str:
    return f"{fmean(flags):.1%} of {len(flags)}"


def all_equal(scale: int) -> None:
    rows = []
    for name, method in {"search": Search(), "paper": Paper()}.items():
        for photos, searches in EQUAL.items():
            frozen, verdicts = runs(Truth(), photos, scale * searches, method)
            learned = share([one.kind == "learned" for one in frozen])
            proven = share([one.gain == "proven" for one in verdicts])
            rows.append([name, str(photos), learned, proven, share([one.champion for one in verdicts])])
    show_table("All candidates are equal", ["method", "photos", "learned frozen", "proven", "any deploy"], rows)


def losing(scale: int) -> None:
    """Every frame gains on vague rows, so that one is frozen, and loses on clear ones. Keeping direct is truly safe."""
    truths = {
        "5 points, and no other change": Truth(frame=0.3, frame_on_clear=-0.05, steady_on_clear=True),
        "3 points, among chance changes": Truth(frame=0.3, frame_on_clear=-0.03),
    }
    rows = []
    for photos, searches in LOSING.items():
        cells = []
        for truth in truths.values():
            safe = []
            for number in range(scale * searches):
                frozen, verdicts = simulate(truth, photos, 1000 * photos + number, 2 * TESTS, Search())
                if frozen.strategy.prompt.template != YesOrNo().frames[0]:
                    safe += [one.selected.safety["general"] == "safe" for one in verdicts]
            cells.append(share(safe))
        rows.append([str(photos), *cells])
    show_table("Called safe, although the clear rows lose", ["photos", *truths], rows)


def gains(scale: int) -> None:
    rows = []
    for gain, sizes in GAINS.items():
        for photos, searches in sizes.items():
            frozen, verdicts = runs(Truth(rewrite=gain), photos, scale * searches, Search())
            learned = share([one.kind == "learned" for one in frozen])
            proven = share([one.gain == "proven" for one in verdicts])
            deployed = share([one.action == "deploy" for one in verdicts])
            rows.append([f"{100 * gain:g}", str(photos), learned, proven, deployed])
    show_table("Rewriting gains", ["points", "photos", "learned frozen", "proven", "deploy"], rows)


def main() -> None:
    parts = {"equal": all_equal, "gains": gains, "losing": losing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of searches")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.scale)


if __name__ == "__main__":
    main()
