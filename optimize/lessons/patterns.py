"""Finds, without a call, the words that wrong requests have in common, and those that mean nothing or mark a plain one.

A request in shorthand has a cue, which says what is asked, and maybe a thing and some filler. A plain wording of it
keeps the thing and drops the others. Of those, the cue is the one that can stand alone and whose requests ask alike.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import combinations
from statistics import fmean

from evaluate.data.sample import Sample
from evaluate.words import QUESTION_WORDS, around, content_words, has_phrase, opens_a_question, without_edges, words
from optimize.strategies.parts.lessons import Author, Lesson, rest_of

_COMPARED = 30
"""How alike a word's requests are is taken from so many of them."""
_RARE_IN_SHORTHAND = 0.02


class Vocabulary:
    def __init__(
        self,
        wrong: Sequence[Sample],
        readable: Sequence[Sample],
        wordings: Mapping[str, str],
        answers: Mapping[str, str],
    ) -> None:
        """`wrong` are the training rows to learn from, and `readable` all rows whose words may be counted.

        By row, `wordings` has the plain wordings that are known, and `answers` the references.
        """
        self._said = {row.id: set(words(row.instruction)) for row in (*readable, *wrong)}
        self._rows: dict[str, list[Sample]] = {}
        for row in readable:
            for word in sorted(self._said[row.id]):
                self._rows.setdefault(word, []).append(row)
        self._wrong, self._others = {row.id for row in wrong}, len(readable) - len(wrong)
        self._wordings = {name: words(wording) for name, wording in wordings.items()}
        self._asked = {
            row.id: {*self._wordings.get(row.id, ()), *(f"={word}" for word in words(answers[row.id]))}
            - self._said[row.id]
            for row in wrong
        }
        recurring = {word for word, rows in self._rows.items() if len({row.group for row in rows}) > 1}
        self._odd = {word for word in recurring if self._is_odd(word)}
        usual = self._likeness(list(self._asked))
        ranks = {word: self._rank_of(word, usual) for word in recurring}
        self._rank: dict[str, tuple[float, ...]] = {}
        for word in sorted(ranks, key=lambda word: (ranks[word], word), reverse=True):
            wider = [other for other in self._always_beside(word) if ranks.get(other, ranks[word])[2] > ranks[word][2]]
            self._rank[word] = not (wider or self._goes_with_any(word)), *ranks[word]

    def cue(self, row: Sample, spent: Collection[str] = ()) -> str:
        """The word of the request that most likely says what is asked, or "" if none recurs."""
        found = sorted(word for word in self._said[row.id] if word in self._rank and word not in spent)
        return max(found, key=self._rank.__getitem__, default="")

    def patterns(self, rows: Sequence[Sample], spent: Collection[str] = ()) -> dict[str, list[Sample]]:
        """The rows by their cue's term, the largest group first. A word that plain wordings keep needs three rows.

        Rows whose cue is in a `spent` term move on to their next word, if three of them share it.
        """
        groups: dict[str, list[Sample]] = {}
        spent = {word for term in spent for word in words(term)}
        following = Counter(self.cue(row, spent) for row in rows)
        for row in rows:
            word = self.cue(row, spent)
            groups.setdefault(word if word and following[word] >= 3 else self.cue(row), []).append(row)
        for word in [word for word, found in groups.items() if word and word not in self._odd and len(found) < 3]:
            groups.setdefault("", []).extend(groups.pop(word))
        terms: dict[str, list[Sample]] = {}
        for word, found in groups.items():
            terms.setdefault(word and self._term(word), []).extend(found)
        return dict(sorted(terms.items(), key=lambda group: (not group[0], -len(group[1]))))

    def _term(self, word: str) -> str:
        """With the dropped words that stand next to it in all its vague rows, and in few others, as in "sit rep"."""

        def vague(one: str) -> list[str]:
            return [row.instruction for row in self._rows[one] if row.ambiguous or row.id in self._wrong]

        texts, term = vague(word), [word]
        for is_after in (False, True) if len(texts) > 2 else ():
            while True:
                sides = [words(around(text, " ".join(term))[is_after]) for text in texts]
                beside, *others = {side[0 if is_after else -1] if side else "" for side in sides}
                if others or beside not in self._odd or len(vague(beside)) > 2 * len(texts):
                    break
                term = [*term, beside] if is_after else [beside, *term]
        if len(term) == 1:
            return word
        typed = unicodedata.normalize("NFC", texts[0].lower())
        before, after = around(typed, " ".join(term))
        return typed.removeprefix(before).removesuffix(after)

    def filler(self) -> set[str]:
        """The words that plain wordings drop, and that mostly stand beside a likelier cue.

        A wording that keeps its request's cue has mistaken that for the thing, and what it drops says nothing.
        """
        found = set()
        for word in self._odd:
            rows = [row for row in self._rows[word] if row.id in self._wordings]
            plain = [self._wordings[row.id] for row in rows if self.cue(row) not in self._wordings[row.id]]
            is_dropped = len(plain) > 1 and _share_with(word, plain) <= 1 / 3
            if is_dropped and fmean(self.cue(row) == word for row in rows) < 0.5:
                found.add(word)
        return found

    def _always_beside(self, word: str) -> set[str]:
        """The words that all its wrong rows have, and others too. One whose rows ask more alike is the better cue."""
        rows = {row.id for row in self._rows[word]} & self._wrong
        shared = set.intersection(*(self._said[name] for name in rows)) if rows else set()
        return {other for other in shared if rows < {row.id for row in self._rows[other]} & self._wrong}

    def _goes_with_any(self, word: str) -> bool:
        """Whether a fourth of its wrong rows have a likelier common cue, and not always the same. No cue does that."""
        rows = [row for row in self._rows[word] if row.id in self._wrong]
        cues = [cue for row in rows if (cue := self.cue(row)) and self._rank[cue][0]]
        cues = [cue for cue in cues if 2 * len(self._rows[cue]) >= len(self._rows[word])]
        return len(set(cues)) > 1 and 4 * len(cues) >= len(rows)

    def _is_odd(self, word: str) -> bool:
        """Whether plain wordings drop it or, where none is known, it is much more common in wrong requests."""
        if wordings := [self._wordings[row.id] for row in self._rows[word] if row.id in self._wordings]:
            return _share_with(word, wordings) <= 0.5
        wrong = sum(row.id in self._wrong for row in self._rows[word])
        return wrong * self._others > 1.5 * (len(self._rows[word]) - wrong) * len(self._wrong)

    def _rank_of(self, word: str, usual: float) -> tuple[bool, bool, float, int]:
        wrong = [row.id for row in self._rows[word] if row.id in self._wrong]
        alone = sum(self._said[name] & self._odd == {word} for name in wrong)
        likeness = (self._likeness(wrong) - usual) * len(wrong) / (len(wrong) + 3)
        return word in self._odd, 5 * alone >= len(wrong) > 0, likeness * (likeness > 0.03), -len(self._rows[word])

    def _likeness(self, names: Sequence[str]) -> float:
        """The mean overlap between two of these rows, in their references and in what their plain wordings add."""
        pairs = list(combinations([self._asked[name] for name in names[:_COMPARED]], 2))
        return fmean(len(one & other) / max(1, len(one | other)) for one, other in pairs) if pairs else 0.0


def _share_with(word: str, wordings: Sequence[Sequence[str]]) -> float:
    return fmean(any(same_word(word, other) for other in wording) for wording in wordings)


def same_word(one: str, other: str) -> bool:
    """Also where one has a short ending that the other lacks, as a plural does."""
    shorter, longer = sorted((one, other), key=len)
    return shorter == longer or (len(shorter) > 2 and len(longer) - len(shorter) == 1 and longer.startswith(shorter))


def plain_markers(shorthand: Sequence[str], plain: Sequence[str], known: Collection[str] = ()) -> set[str]:
    """The words that shorthand requests all but never have: question words, the `known` markers, and those that are
    more common in plain requests than chance explains."""
    from scipy.special import bdtrc

    counts = Counter(word for text in plain for word in set(words(text)))
    share = len(plain) / max(1, len(plain) + len(shorthand))
    found = set()
    for word in {*QUESTION_WORDS, *known, *(word for word, count in counts.items() if count > 2)}:
        others = sum(has_phrase(text, word) for text in shorthand)
        is_common = bdtrc(counts[word] - 1, counts[word] + others, share) < 0.001
        if others <= _RARE_IN_SHORTHAND * len(shorthand) and (word in QUESTION_WORDS or word in known or is_common):
            found.add(word)
    return found


def generalised(request: str, wording: str, cue: str, filler: Collection[str], source: Author) -> Lesson | None:
    """None where the wording still has the cue, or lacks some of what the request is about."""
    wording = " ".join(wording.replace("{", "(").replace("}", ")").split())
    if not words(wording) or has_phrase(wording, cue):
        return None
    said, (before, after) = words(wording), map(words, around(request, cue))
    middle = said[len(before) : len(said) - len(after)]
    if middle and before and len(before + after) > 1 and said == before + middle + after:
        return replacing(cue, " ".join(middle), source)
    rest = words(rest_of(request, cue, filler))
    shared = SequenceMatcher(None, rest, said, autojunk=False).find_longest_match()
    thing = " ".join(said[shared.b : shared.b + shared.size])
    if not content_words(thing):
        return None if content_words(" ".join(rest)) else rewording(cue, wording[0].upper() + wording[1:], source)
    template = "{rest}".join(around(wording, thing)).replace(" an {rest}", " a {rest}")
    if content_words(" ".join(rest)) & set(words(template)) or words(template) == ["rest"]:
        return None
    return rewording(cue, template[0].upper() + template[1:], source)


def names_its_own_thing(lesson: Lesson) -> bool:
    """As "What color is the car?" does for a request that names none. Written without a photo, that is made up."""
    return bool(re.fullmatch(r"(\S+ ){3,}the \w+\?", lesson.wording))


def rewording(cue: str, wording: str, source: Author) -> Lesson:
    wording += "?" * (opens_a_question(wording) and wording[-1] not in "?.!")
    typed = f"{cue} X" if "{rest}" in wording else cue
    text = f'"{typed}" means "{wording.replace("{rest}", "X")}"'
    return Lesson(text=text, when=(cue,), wording=wording, source=source)


def replacing(cue: str, meaning: str, source: Author) -> Lesson:
    meaning = without_edges(meaning, ())
    return Lesson(text=f'"{cue}" means "{meaning}".', when=(cue,), replacement=meaning, source=source)
