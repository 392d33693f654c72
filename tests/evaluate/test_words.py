from hypothesis import given, settings
from hypothesis import strategies as st

from evaluate.words import content_words, is_question, spaced_words, words
from optimize.teacher import checks
from optimize.teacher.checks import objection, quotes
from optimize.teacher.reflection import token_count


@settings(derandomize=True, deadline=None)
@given(st.text("aZ9_ .'-é\u2019“ßя"))
def test_text_with_spaces_has_the_words_that_it_had(text):
    assert words(text) == spaced_words(text)


def test_text_without_spaces_has_words_to_share():
    assert words("红色iPhone 15吗") == ["红", "色", "iphone", "15", "吗"]
    assert words("लाल दिल") == ["लाल", "दिल"]
    assert content_words("那个杯子呢") == content_words("这是杯子吗") == {"杯", "子"}
    assert [is_question(text) for text in ("杯子是什么颜色", "ما هذا؟", "杯子是红色的。")] == [True, True, False]


def test_the_teachers_checks_read_text_without_spaces(caplog):
    checks._say_unchecked.cache_clear()
    sample = ["远处那个杯子什么颜色"]
    assert objection("请把模糊的问题改写成明确的问题。", sample) is None
    assert objection("图片中有一个红色的杯子放在桌子上。", sample) == "an answer or a caption, not an instruction"
    assert objection("把问题改写清楚。例如远处那个杯子是指哪个。", sample) == "quotes the sample"
    assert quotes("Rewrite requests such as 远处那个杯子.", sample)
    assert token_count("红色的杯子") == 5
    assert objection("Перепиши вопрос так, чтобы он был понятен.", sample) is None
    assert "not told from captions" in caplog.text
    assert objection("Красный.", sample)
