import pytest

from evaluate.models import LocalModel
from evaluate.models.engine.chat import ChatTemplate
from evaluate.models.engine.drafts import Draft
from tests import repositories, tiny
from tests.evaluate.models.engine.test_engine import A, ask

ASKS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}assistant:"
TEMPLATES = {
    "with a switch": ASKS
    + "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}",
    "opens the thoughts": ASKS + "{{ '<think>\\n' }}{% endif %}",
    "plain": ASKS + "{% endif %}",
}


def template_of(name, budget, marks=("<think>", "</think>")):
    tokenizer = tiny.tokenizer(*marks)
    tokenizer.chat_template = TEMPLATES[name]
    return ChatTemplate(tokenizer, reasoning_tokens=budget)


def reply_of(template, thoughts, answer, **options):
    """From a model that writes its thoughts until they are closed, by itself or for it, and then its answer."""
    request, words = ask("hm", **options), template.tokenizer
    draft = Draft(request, template.tokens(template.render(request)), template, frozenset([words.eos_token_id]))
    thoughts, answer = words.encode(thoughts), words.encode(answer + "<end>")
    while not draft.done:
        written = words.decode(draft.tokens)
        if "</think>" not in written:
            draft.add(thoughts.pop(0) if thoughts else 0, -1.0)
        elif not written.partition("</think>")[2].startswith("\n\n"):
            draft.add(words.encode("\n")[0], -1.0)
        else:
            draft.add(answer.pop(0), -0.5)
    return draft.reply()


@pytest.mark.parametrize("name", ["with a switch", "opens the thoughts"])
def test_the_prompt_closes_the_thoughts_unless_thinking_is_asked_for(name):
    off, on, closed = template_of(name, 0), template_of(name, 50), "user: hm<end>assistant:<think>\n\n</think>\n\n"
    assert off.render(ask("hm")) == closed
    assert "</think>" not in on.render(ask("hm"))
    assert on.render(ask("hm", continuations=("Yes",))) == closed
    assert on.render(ask("hm"), "Yes") == closed + "Yes"
    assert off.render(ask("hm"), "Yes", ended=True) == closed + "Yes<end>"


@pytest.mark.parametrize("marks", [("<think>", "</think>"), ()], ids=["marks are tokens", "marks are spelled"])
@pytest.mark.parametrize(
    ("name", "thoughts"),
    [
        ("with a switch", "<think>\nA dog?\nNo.</think>"),
        ("opens the thoughts", "A dog?\nNo.</think>"),
        ("opens the thoughts", "A dog? " * 20),
        ("opens the thoughts", "A dog?<end>"),
    ],
    ids=["opened by the model", "opened by the template", "past the budget", "ended without an answer"],
)
def test_thoughts_are_never_the_answer_and_count_against_none_of_its_limits(name, thoughts, marks):
    reply = reply_of(template_of(name, 30, marks), thoughts, "A cat", max_tokens=8, stop=("\n",))
    assert (reply.text, reply.finish, reply.logprob) == ("A cat", "stop", -3.0)
    assert 10 < reply.usage.completion_tokens <= 30 + 11 + 6


def test_a_model_that_thinks_unasked_is_made_to_answer():
    reply = reply_of(template_of("plain", 0), "<think>" + "A dog? " * 20, "A cat")
    assert (reply.text, reply.usage.completion_tokens) == ("A cat", 1 + 4 + 6)


def test_thoughts_that_nothing_opened_are_dropped():
    assert reply_of(template_of("plain", 0), "A dog?</think>", "A cat", max_tokens=30).text == "A cat"


def test_a_thinking_model_answers_after_its_budget_on_both_paths(tmp_path):
    from evaluate.models.engine.fallback import BatchedGenerate

    config, words, files = repositories.qwen3_vl()
    files["chat_template.json"] = {"chat_template": repositories.chatml(asking="{{ '<think>\\n' }}")}
    folder = str(repositories.write_repository(tmp_path, config, words, files))
    off, on = (LocalModel(name=folder, precision="float32", thinking=one, reasoning_tokens=9) for one in (False, True))
    request = ask("what is it", A, max_tokens=4)
    (direct,), (thought,) = off.complete([request]), on.complete([request])
    (plain,) = BatchedGenerate(on.engine().model, on.engine().template).complete([request])
    assert (direct.usage.completion_tokens, thought.usage.completion_tokens) == (4, 9 + 3 + 4)
    assert (plain.text, plain.logprob) == (thought.text, pytest.approx(thought.logprob, abs=2e-3))
    assert off.info().identity != on.info().identity
