"""Fits a map or a classifier for one kind of request, with a version for each photo that has not seen that photo."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evaluate.data.sample import Sample
from evaluate.models.protocol import Reply
from optimize.lessons.finding.labels import LabelSet
from optimize.strategies.parts.labels import Classifier, LabelMap, Vector, said
from optimize.strategies.parts.protocol import folds

_LONGEST_SAYING = 80
"""In characters. A longer reply will not come again, and may quote what a photo shows."""


def fit_map(
    label_set: LabelSet, rows: Sequence[Sample], answers: Mapping[str, str], field: str | None, balanced: bool
) -> LabelMap:
    """`answers` has the student's answer to each row. With `balanced`, a rare label counts as much as a common one."""
    blank = LabelMap(lesson=label_set.lesson.id, meanings={}, answer_field=field)

    def fit(some: Sequence[Sample]) -> LabelMap:
        frequency = Counter(label_set.labels[row.id] for row in some)
        meant: dict[str, Counter[str]] = {}
        for row in some:
            saying = said(answers[row.id])
            if 0 < len(saying) <= _LONGEST_SAYING:
                meant.setdefault(saying, Counter())[label_set.labels[row.id]] += 1

        def likeliest(saying: str) -> str:
            # A saying that is itself a label starts one row ahead, so that a single odd reference does not move it.
            counts = meant[saying] + Counter(filter(None, [label_set.named(saying)]))
            weight = {label: 1 / max(1, frequency[label]) if balanced else 1 for label in counts}
            return max(counts, key=lambda label: (counts[label] * weight[label], said(label) == saying))

        return blank.changed(meanings={saying: likeliest(saying) for saying in sorted(meant)})

    return blank.cross_fit(rows, fit)


@dataclass(frozen=True, slots=True)
class Inputs:
    """What a classifier reads."""

    scores: bool
    features: bool


def fit_classifier(
    blank: Classifier,
    inputs: Inputs,
    label_set: LabelSet,
    rows: Sequence[Sample],
    replies: Mapping[str, Reply],
    balanced: bool,
) -> Classifier:
    """`replies` are to the requests of `blank`, which asks for all that the student can give.

    The versions send those same requests, so that scoring them takes no new call. What is frozen asks only for the
    `inputs`.
    """
    vectors = {row.id: blank.inputs(replies[row.id]) for row in rows}
    is_score = np.arange(len(vectors[rows[0].id])) < len(blank.scored)
    is_read = np.where(is_score, inputs.scores, inputs.features)

    def fit(some: Sequence[Sample]) -> tuple[tuple[str, ...], Vector]:
        table = np.array([vectors[row.id][is_read] for row in some])
        return _logistic_regression(table, [label_set.labels[row.id] for row in some], balanced)

    versions: dict[str, Classifier] = {}
    for learned_from, held_out in folds(rows):
        labels, weights = fit(learned_from)
        padded = np.zeros((len(labels), len(is_read) + 1))
        padded[:, np.append(is_read, True)] = weights
        version = blank.changed(labels=labels, weights=Classifier.packed(padded))
        versions.update(dict.fromkeys((row.group for row in held_out), version))

    labels, weights = fit(rows)
    scored = blank.scored if inputs.scores else ()
    whole = blank.changed(scored=scored, sees=inputs.features, labels=labels, weights=Classifier.packed(weights))
    return whole.with_versions(versions)


def _logistic_regression(table: Vector, wanted: Sequence[str], balanced: bool) -> tuple[tuple[str, ...], Vector]:
    """The labels, and for each its weights on the unscaled columns of the table, with its bias last."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    if len(set(wanted)) == 1:
        return (wanted[0],), np.zeros((1, table.shape[1] + 1))
    scaler = StandardScaler().fit(table)
    model = LogisticRegression(max_iter=1000, class_weight="balanced" if balanced else None)
    model.fit(scaler.transform(table), wanted)
    slopes = model.coef_ / scaler.scale_
    weights = np.column_stack([slopes, model.intercept_ - slopes @ scaler.mean_])
    if len(model.classes_) == 2:  # scikit-learn gives the second label's lead over the first
        weights = np.vstack([np.zeros_like(weights), weights])
    return tuple(model.classes_.tolist()), weights
