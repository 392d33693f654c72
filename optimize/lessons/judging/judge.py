"""Decides which lessons stay. Each is judged by what it adds with the others in place, on other photos."""

from collections.abc import Sequence

from evaluate.data.sample import Sample
from evaluate.kinds import ALL_BUT_ALWAYS
from evaluate.results import RIGHT
from evaluate.words import content_words, words
from optimize.lessons.drafting.review import is_ruled_out
from optimize.lessons.judging.evidence import Evidence
from optimize.lessons.judging.prospects import hopeless_rules
from optimize.lessons.judging.trials import FIRST_LAP, Draft, Finding, Trials, is_clear
from optimize.strategies.parts.lessons import USUAL_LONGEST_THING, Lesson, Lessons, Way
from optimize.strategies.parts.rules import form_of, rest_of

FALSE_DISCOVERIES = 0.05
"""The share of the kept lessons that may be there by luck."""
_MOST_WORDINGS = 6
"""So many wordings for one word race at a time, those first that were proposed most often."""
_HEATS = ((6, 3), (24, 1))
"""The wordings share so many rows, after which so many of them go on."""
_HEAD_START = 1.5
"""In rows. A new wording takes the place of a given or a kept one only if it gets two more of them right."""
_PROMISING = 0.2
"""The p-value under which a lesson that has not passed is called unproven, and not wrong."""
_ENOUGH_ROWS = 3
"""Fewer say nothing against a lesson that was given."""
_SPARE_WORDS = 2
"""A new request's thing may be so much longer than the longest that a rule was tested on."""


class Judge:
    def __init__(self, trials: Trials, start: Lessons, rejected: Sequence[Lesson] = ()) -> None:
        """`start` is the part of the experience to continue from, and `rejected` what a person has ruled out in it."""
        self._rejected = rejected
        self._trials = trials
        self._start = start
        self.tried: list[Draft] = []
        self._chances: dict[str, float] = {}
        """The latest p-value of each lesson that had rows to be tested on, by its id."""

    def those_that_help(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Of the lessons so far and the new drafts, those that stay, the surest first."""
        drafts = self._without_the_hopeless(self._without_repeats(drafts))
        if all(draft.is_kept for draft in drafts):
            return drafts
        self._note_the_shorthand(drafts)
        self._choose_the_way(drafts)
        contenders = self._best_wordings(drafts)
        new = [draft for draft in contenders if not draft.is_kept]
        earlier = [draft for draft in contenders if draft.is_kept]
        in_place = self._drop_those_that_add_nothing(contenders, new, must_prove=True)
        if len(in_place) < len(contenders):  # a lesson may only have undone the harm of one that has left since
            in_place = self._drop_those_that_add_nothing(in_place, [one for one in new if one.is_kept], must_prove=True)
        in_place = self._drop_false_discoveries(in_place, new)
        if any(draft.is_kept for draft in new):  # which may have made an earlier lesson needless
            in_place = self._drop_those_that_add_nothing(in_place, earlier, must_prove=False)
        return _surest_first(in_place)

    def _without_repeats(self, drafts: Sequence[Draft]) -> list[Draft]:
        """A lesson that is proposed again gets a vote, and may be tested on the photos that it first came from.

        One that has had its test and showed no promise gets no other, since one of many would pass by luck.
        """
        by_content = {_content(draft.lesson): draft for draft in self.tried}
        distinct: list[Draft] = []
        for draft in drafts:
            first = by_content.setdefault(_content(draft.lesson), draft)
            if first is not draft:
                first.votes += 1
                first.seen &= draft.seen
            if first.origin == "learned" and is_ruled_out(first.lesson, self._rejected, self._start.lessons):
                first.status = "rejected"
                continue
            has_failed = not first.is_kept and first.status != "replaced" and _shows_no_promise(first.evidence)
            if first not in distinct and not has_failed:
                distinct.append(first)
        self.tried = list(by_content.values())
        return distinct

    def _without_the_hopeless(self, drafts: Sequence[Draft]) -> list[Draft]:
        hopeless = hopeless_rules(self._trials, drafts)
        for draft, evidence in hopeless.items():
            draft.evidence = evidence
            has_failed = evidence.counts.applied > 0 and evidence.gain <= 0
            draft.status = "wrong" if has_failed else "unproven"
            if evidence.counts.applied:  # it counts among the lessons that were tried in vain
                self._chances[draft.lesson.id] = 1.0
        return [draft for draft in drafts if draft not in hopeless]

    def _note_the_shorthand(self, drafts: Sequence[Draft]) -> None:
        """Records the shapes of the requests that have these words, and which lessons keep to such requests."""
        trials = self._trials
        filler = trials.blank.filler
        rows = [row for row in trials.rows if trials.is_misunderstood(row) and not row.private]
        forms = set(self._start.forms)
        lengths = [self._start.longest_thing - _SPARE_WORDS] if self._start.forms else []
        for draft in (draft for draft in drafts if draft.lesson.is_a_meaning):
            requests = [
                (row.instruction, phrase) for row in rows if (phrase := draft.lesson.phrase_in(row.instruction))
            ]
            shorthand = [request for request in requests if form_of(*request, filler)]
            forms.update(form_of(*request, filler) or "" for request in shorthand)
            lengths += [len(words(rest_of(*request, filler))) for request in shorthand]
            if requests:
                draft.lesson = draft.lesson.changed(shorthand_only=len(shorthand) >= ALL_BUT_ALWAYS * len(requests))
        longest = max(lengths) + _SPARE_WORDS if lengths else USUAL_LONGEST_THING
        trials.blank = trials.blank.changed(forms=tuple(sorted(forms)), longest_thing=longest)

    def _choose_the_way(self, drafts: Sequence[Draft]) -> None:
        """A student behind an endpoint shows only now whether it follows prose. If it does not, rules are used."""
        trials = self._trials
        with_rules = [draft for draft in drafts if draft.lesson.has_rule]
        if trials.blank.way == "rule" or any(draft.is_kept and draft.status == "helps" for draft in with_rules):
            return
        kept = [draft for draft in drafts if draft.is_kept]
        one_for_each_word = list({draft.lesson.id: draft for draft in reversed(with_rules)}.values())
        gains: dict[Way, float] = {}
        for way in ("rule", "matching"):
            trials.blank = trials.blank.changed(way=way)
            gains[way] = sum(one.gain for one in self._heat(one_for_each_word, kept, _HEATS[0][0]).values())
        if gains["rule"] > 2 * max(0.0, gains["matching"]):
            trials.blank = trials.blank.changed(way="rule")

    def _best_wordings(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Drafts with one id are about the same word, and race for one place. The most promising winner is first."""
        kept = [draft for draft in drafts if draft.is_kept]
        races: dict[str, list[Draft]] = {}
        for draft in sorted(drafts, key=lambda draft: (not draft.is_pinned, not _is_established(draft), -draft.votes)):
            races.setdefault(draft.lesson.id, []).append(draft)
        for race in races.values():
            self.tried = [one for one in self.tried if one not in race[_MOST_WORDINGS:] or _is_established(one)]
            _set_aside(race, 1 if race[0].is_pinned else _MOST_WORDINGS)
        for rows, places in _HEATS:
            open_races = [race for race in races.values() if len(race) > places]
            found = self._heat([draft for race in open_races for draft in race], kept, rows)
            for draft, evidence in found.items():
                draft.evidence = draft.evidence if draft.is_kept else evidence
            for race in open_races:
                race.sort(key=lambda draft: -_merit(draft, found[draft]))
                _set_aside(race, places)

        winners = [winner for (winner,) in races.values()]
        new = [draft for draft in winners if not draft.is_kept]
        for draft, evidence in self._heat(new, kept, _HEATS[-1][0]).items():
            draft.evidence = evidence
        return _surest_first(winners)

    def _heat(self, drafts: Sequence[Draft], kept: Sequence[Draft], size: int) -> dict[Draft, Evidence]:
        """What each draft adds to the lessons so far, on so many of its target rows."""
        trials = self._trials
        entries: list[tuple[Lessons, list[Sample]]] = []
        for draft in drafts:
            others = [one for one in kept if one.lesson.id != draft.lesson.id]
            rows = [row for row in trials.rows_for(draft) if trials.is_target(row)][:size]
            entries += [(trials.part(others), rows), (trials.part([*others, draft]), rows)]
        outcomes = trials.score(entries)
        return {
            draft: trials.scales.weigh(outcomes[2 * at], outcomes[2 * at + 1], entries[2 * at][1])
            for at, draft in enumerate(drafts)
        }

    def _drop_those_that_add_nothing(
        self, in_place: Sequence[Draft], judged: Sequence[Draft], must_prove: bool
    ) -> list[Draft]:
        """Takes out one of the `judged` at a time, the weakest first, and puts it back if it is missed.

        So of two lessons that say the same one stays, and two that work only together both do. A lesson that has
        passed in an earlier round need not prove its gain again, as long as it still has one.
        """
        trials = self._trials
        in_place = list(in_place)
        trials.score([(trials.part(in_place), trials.rows_for(draft)[:FIRST_LAP]) for draft in judged])  # in one batch
        for done, draft in enumerate(sorted(judged, key=in_place.index, reverse=True)):
            others = [one for one in in_place if one is not draft]
            its_share = trials.calls_left() // (len(judged) - done)
            evidence = trials.compare(trials.part(others), trials.part(in_place), trials.rows_for(draft), its_share)
            if draft.is_kept and evidence.counts.applied < draft.evidence.counts.applied and not is_clear(evidence):
                continue  # the calls have run out, and less is known now than was before
            has_helped = not must_prove and draft.status == "helps" and evidence.gain > 0
            draft.evidence = evidence
            if evidence.counts.applied and not has_helped:
                wordings = sum(one.lesson.id == draft.lesson.id for one in self.tried)
                self._chances[draft.lesson.id] = evidence.chance(wordings)
            _decide(draft, helps=has_helped or self._chances.get(draft.lesson.id, 1.0) <= FALSE_DISCOVERIES)
            if not draft.is_kept:
                in_place = others
        return in_place

    def _drop_false_discoveries(self, in_place: Sequence[Draft], new: Sequence[Draft]) -> list[Draft]:
        """The more lessons have been tried in vain, the surer a new one has to be (Benjamini and Hochberg)."""
        from scipy.stats import false_discovery_control

        if self._chances:
            corrected = dict(zip(self._chances, false_discovery_control(list(self._chances.values())), strict=True))
            for draft in new:
                if draft.status == "helps" and corrected[draft.lesson.id] > FALSE_DISCOVERIES:
                    _decide(draft, helps=False)
        return [draft for draft in in_place if draft.is_kept]


def _content(lesson: Lesson) -> tuple[str, ...]:
    return lesson.id, lesson.text.casefold(), lesson.wording.casefold()


def _shows_no_promise(evidence: Evidence) -> bool:
    return evidence.counts.applied >= FIRST_LAP and evidence.chance() >= _PROMISING


def _is_established(draft: Draft) -> bool:
    return draft.is_kept or draft.origin != "learned"


def _set_aside(race: list[Draft], places: int) -> None:
    for loser in race[places:]:
        loser.status = "replaced"
        loser.is_kept = False
    del race[places:]


def _merit(draft: Draft, evidence: Evidence) -> float:
    """Its gain for a row. A wording's nouns may come from one photo, so the first costs half a row and others one."""
    nouns = len(content_words(draft.lesson.wording) - {"rest"})
    wordiness = max(0.0, nouns - 0.5)
    head_start = _HEAD_START if _is_established(draft) else 0.0
    return (evidence.gain + head_start - wordiness) / (evidence.counts.applied + 1)


def _surest_first(drafts: Sequence[Draft]) -> list[Draft]:
    """Where two wordings fit one request, the first is used."""
    return sorted(drafts, key=lambda draft: -draft.evidence.gain / (draft.evidence.counts.applied + _ENOUGH_ROWS))


def _decide(draft: Draft, helps: bool) -> None:
    """A new lesson needs evidence for it, and a given one leaves only on evidence against it."""
    evidence = draft.evidence
    is_proven = helps and draft.needs_proof and evidence.counts.applied > 0
    draft.status = "helps" if is_proven else _finding(evidence)
    if draft.origin == "learned" and draft.status != "helps" and evidence.gain > 0:
        draft.status = "unproven"
    if draft.is_pinned:
        draft.is_kept = True
    elif draft.origin == "learned" and _dictates(draft.lesson, evidence):
        draft.status = "dictates"
        draft.is_kept = False
    elif draft.origin == "start":
        does_harm = evidence.gain <= -2
        is_rightly_doubted = draft.is_doubted and evidence.gain <= 0 and evidence.counts.applied >= _ENOUGH_ROWS
        draft.is_kept = not (does_harm or is_rightly_doubted)
        if draft.is_kept and draft.status == "wrong":
            draft.status = "unproven"
    elif draft.origin == "file":
        draft.is_kept = draft.status in ("helps", "untested", "unproven")
    else:
        draft.is_kept = draft.status == "helps" or (evidence.gain > 0 and not draft.needs_proof)


def _dictates(lesson: Lesson, evidence: Evidence) -> bool:
    """Whether a lesson from a log has gained only by having the student repeat the lesson's own words."""
    reply = content_words(evidence.dictated_reply)
    own_words = words(" ".join([lesson.text, lesson.wording, lesson.replacement]))
    return lesson.is_from_a_log and bool(reply) and reply <= set(own_words)


def _finding(evidence: Evidence) -> Finding:
    """For a lesson that has not passed."""
    if not evidence.counts.applied:
        return "untested"
    if evidence.gain <= -2:
        return "wrong"
    if evidence.counts.applied < _ENOUGH_ROWS or evidence.chance() < _PROMISING:
        return "unproven"
    return "not needed" if evidence.right_before >= RIGHT else "wrong"
