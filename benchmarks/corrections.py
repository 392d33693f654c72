"""Counts the corrections that the rule and a teacher find among second turns that people wrote.

python -m benchmarks.corrections DATA/corrections/rows.jsonl --teacher http://127.0.0.1:8000/v1
"""

import argparse
import json
import random
from pathlib import Path

from evaluate.data.corrections import Corrections, Turns
from evaluate.data.objections import correction_in
from evaluate.models import HostedModel
from optimize.lessons.finding.logs import read_turns
from optimize.teacher.reflection import Teacher


def report(name: str, found: Corrections, is_a_correction: dict[Turns, bool]) -> None:
    for wanted, noun in ((True, "corrections"), (False, "follow-ups")):
        members = [turns for turns, label in is_a_correction.items() if label == wanted]
        print(
            f"{name} takes {sum(bool(found.get(turns)) for turns in members)} of {len(members)} {noun} for corrections."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--teacher", metavar="URL")
    parser.add_argument("--teacher-name", default="teacher")
    given = parser.parse_args()

    rows = [json.loads(line) for line in given.rows.read_text().splitlines()]
    random.Random(0).shuffle(rows)
    labels = {
        Turns(*(turn["content"] for turn in row["history"][-2:]), row["instruction"]): row["correction"] for row in rows
    }
    report("The rule", {turns: correction_in(turns.said, turns.replied, set()) for turns in labels}, labels)
    if given.teacher:
        model = HostedModel(name=given.teacher_name, base_url=given.teacher, timeout=1800, concurrency=16)
        report("The teacher", read_turns(Teacher(model, False, attempts=1, max_tokens=120), list(labels), 0), labels)


if __name__ == "__main__":
    main()
