"""An experience that declines, behind the proxy."""

import pytest

from evaluate.declining import Abstention
from optimize.strategies.composed import Composed
from optimize.strategies.parts.declining import Decliner
from tests.pipelines.proxy.servers import PROMPT, always, asking, text_of
from tests.scripted import completion

DECLINER = Decliner(terms=Abstention(reply="Which one?", wrong_cost=1), threshold=0.5, right={"#log-odds": 1})
DECLINING = Composed(prompt=PROMPT, parts=(DECLINER,))


@pytest.mark.parametrize(("probability", "text", "status"), [(0.8, "red", "answered"), (0.2, "Which one?", "declined")])
def test_the_confidence_is_in_a_header_and_no_unsure_answer_is_streamed(serve, upstream, probability, text, status):
    upstream.respond = always("red", probability=probability)
    proxy = serve(DECLINING)
    response = proxy.post(asking())
    assert response.json()["choices"][0]["message"]["content"] == text
    assert (response.headers["x-visual-o1"], response.headers["x-visual-o1-status"]) == ("applied", status)
    assert float(response.headers["x-visual-o1-confidence"]) == pytest.approx(probability)
    assert text_of(proxy.create(asking(stream=True))) == text


@pytest.mark.parametrize("failure", [(400, {"error": "no"}), (500, {"error": "no"}), (200, completion("unsure"))])
def test_no_failed_step_lets_an_unchecked_answer_through(serve, upstream, failure):
    upstream.respond = lambda body: failure if body.get("logprobs") else (200, completion("unsure"))
    response = serve(DECLINING).post(asking())
    assert "unsure" not in response.text
    assert response.status_code == failure[0]
