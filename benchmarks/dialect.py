"""Retypes the questions in another synthetic shorthand, to check that what is learned does not suit the first alone.

    python -m benchmarks.dialect DATA/everyday FOLDER
    python -m benchmarks.gains FOLDER/dialect.jsonl --log FOLDER/dialect_log.jsonl

It has other words, filler in every request, a form that opens like a question, and other ways to correct the model.
With --third, its terms are of several words or have marks in them.
"""

import argparse
import json
import random
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.files import json_lines, write_atomically

_WORDS = {
    "grade": r"what colou?r (?:is|are) (?:the )?(.+)",
    "roll": r"how many (.+?)(?: are there| can you see| are (?:visible|shown))?"
    r"(?: in (?:the|this) (?:picture|photo|image))?",
    "spot": r"(?:is|are) there (?:an? |any )?(.+)",
    "berth": r"where (?:is|are) (?:the )?(.+)",
    "drill": r"what (?:is|are) (?:the )?(.+) doing",
    "kit": r"what (?:is|are) (?:the )?(.+) holding.*",
    "core": r"what (?:is|are) (?:the )?(.+) made (?:out )?of",
    "card": r"(?:what|which) (?:sport|game) ().*",
    "bay": r"(?:what|which) room ().*",
    "unit": r"what (?:kind of |type of )?animals? (?:is|are) ().*",
    "line": r"what (?:kind|type) of (\w+) (?:is|are) (?:this|that|these|shown)",
}
_CORRECTED = 0.3


@dataclass(frozen=True)
class Dialect:
    terms: Sequence[str]
    """In the order of `_WORDS`."""
    with_a_thing: Sequence[str]
    alone: Sequence[str]
    corrections: Sequence[str]


_SECOND = Dialect(
    list(_WORDS),
    ("yo {word} {thing}", "{thing} // {word} stat", "can u get {word} of {thing}", "{word} check, {thing}"),
    ("yo {word}", "{word} stat", "can u get {word}", "{word} check"),
    ("nope - {}", "that isn't it. {}", "huh? no. {}", "negative, {}", "I was asking {}"),
)
_THIRD = Dialect(
    "paint job,qty,got eyes on,loc,up to,carrying cap,mat'l,play type,AO,critter ID,make/model".split(","),
    (
        "{thing}: {word}?",
        "hey team, {word} for the {thing}, thx!",
        "{word} - {thing} (urgent)",
        "Quick one. {thing} {word} please",
        "need {word} {thing} by EOD",
    ),
    ("{word}?", "hey team, {word}, thx!", "{word} (urgent)", "Quick one. {word} please", "need {word} by EOD"),
    ("ugh, {}", "not what I wanted: {}", "let me be clearer. {}", "no no, {}", "wrong answer. {}"),
)


def retyped(question: str, dialect: Dialect, rng: random.Random) -> str | None:
    for word, pattern in zip(dialect.terms, _WORDS.values(), strict=True):
        if found := re.fullmatch(pattern, question.lower().rstrip("? ")):
            return rng.choice(dialect.with_a_thing if found[1] else dialect.alone).format(word=word, thing=found[1])
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("everyday", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--third", action="store_true")
    given = parser.parse_args()
    dialect = _THIRD if given.third else _SECOND

    def read(name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (given.everyday / name).read_text().splitlines()]

    rng = random.Random(0)
    rows = []
    log = []
    checked = {row["id"][1:] for row in read("shorthand.jsonl")}  # those whose answers were not found doubtful
    for row in (row for row in read("questions.jsonl") if str(row["id"]) in checked):
        text = retyped(row["instruction"], dialect, rng)
        logged = {"id": row["id"], "image": row["image"], "instruction": text or row["instruction"]}
        rows.append(logged | {"answers": row["answers"], "ambiguous": bool(text)})
        if text and rng.random() < _CORRECTED:
            history = [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]
            correction = rng.choice(dialect.corrections).format(row["instruction"].lower())
            logged |= {"instruction": correction, "history": history}
        log.append(logged)
        (given.folder / row["image"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(given.everyday / row["image"], given.folder / row["image"])
    write_atomically(given.folder / "dialect.jsonl", json_lines(rows))
    write_atomically(given.folder / "dialect_log.jsonl", json_lines(log))
    print(f"{len(rows)} rows, {sum(row['ambiguous'] for row in rows)} in shorthand, in {given.folder}")


if __name__ == "__main__":
    main()
