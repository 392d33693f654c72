"""Fits a decliner's confidence to the answers that a strategy gave, and sets its threshold. It makes no call."""

from collections.abc import Sequence
from dataclasses import dataclass

from evaluate.data.sample import Sample
from optimize.learning.cross_fitting import Fitted
from optimize.learning.error_limit import Rated, lowest_safe_threshold
from optimize.strategies.parts.declining import Decliner, Features
from optimize.strategies.parts.protocol import folds

_MAX_WEIGHTS = 1000


@dataclass(frozen=True, slots=True)
class Answered:
    """A row that the student answered."""

    row: Sample
    features: Features
    score: float
    score_of_declining: float
    """By the task's own metric: above 0 only where the question has no answer."""


@dataclass(frozen=True, slots=True)
class Calibrated:
    """A decliner, and for each group a version that has not seen it."""

    whole: Decliner
    without: dict[str, Decliner]

    @classmethod
    def on(cls, blank: Decliner, answers: Sequence[Answered]) -> "Calibrated":
        without: dict[str, Decliner] = {}
        for _, held_out in folds([answer.row for answer in answers]) if answers else []:
            groups = {row.group for row in held_out}
            fitted = _fit(blank, [answer for answer in answers if answer.row.group not in groups])
            without |= dict.fromkeys(groups, fitted)
        return cls(_fit(blank, answers), without)

    def part(self, **update: object) -> Fitted:
        """With these fields changed, in every version."""
        return Fitted(self.whole, self.without).updated(**update)

    def safe_threshold(self, answers: Sequence[Answered], max_error: float) -> float | None:
        rated = []
        for answer in answers:
            confidence = self.without[answer.row.group].confidence(answer.features)
            rated.append(Rated(confidence, answer.score, answer.row.group))
        return lowest_safe_threshold(rated, max_error)


def _fit(blank: Decliner, answers: Sequence[Answered]) -> Decliner:
    """The weights hold the instructions' words, so private rows are left out."""
    answers = [answer for answer in answers if not answer.row.private]
    update = {"right": _logistic([(one.features, one.score, 1 - one.score) for one in answers])}
    if any(one.score_of_declining for one in answers):
        wrong = [(one, 1 - one.score) for one in answers]
        update["unanswerable"] = _logistic(
            [(one.features, w * one.score_of_declining, w * (1 - one.score_of_declining)) for one, w in wrong]
        )
    return blank.model_copy(update=update)


def _logistic(cases: Sequence[tuple[Features, float, float]]) -> dict[str, float]:
    """Each case has a weight for "yes" and one for "no", since a score may lie between 0 and 1."""
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression

    cases = [*cases, ({"#bias": 3.0}, 0.5, 0.5)]  # so that rows which are all right, or all wrong, can be fitted
    vectorizer = DictVectorizer(sparse=True)
    features = vectorizer.fit_transform([case[0] for case in cases] * 2)
    labels = [True] * len(cases) + [False] * len(cases)
    shares = [yes for _, yes, _ in cases] + [no for _, _, no in cases]
    model = LogisticRegression(fit_intercept=False, max_iter=1000).fit(features, labels, sample_weight=shares)
    weights = {name: round(float(w), 3) for name, w in zip(vectorizer.feature_names_, model.coef_[0], strict=True)}
    first = sorted(weights, key=lambda name: (not name.startswith("#"), -abs(weights[name])))
    return {name: weights[name] for name in first[:_MAX_WEIGHTS]}
