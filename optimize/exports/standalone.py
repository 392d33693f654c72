"""A frozen Visual-O1 experience, for any OpenAI-compatible chat endpoint.

    python THIS_FILE photo.jpg "the far one, what shade" --model NAME --base-url http://localhost:8000/v1

    from THIS_MODULE import Experience
    Experience(model="NAME", base_url="http://localhost:8000/v1").answer("photo.jpg", "the far one, what shade")

It needs only the `openai` package. Pillow is used, if it is there, to scale down or turn the photos that need it.
`answer` is for visual question answering. For the other tasks, give what `clarify` returns to your own model.
"""

import argparse
import math
import os
import re
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

import openai

from evaluate.data.portable import as_png, bare_image, data_url

EXPERIENCE: dict[str, Any] = {}

_OPENAI = "https://api.openai.com/v1"
_OPENERS = """what which who whose whom where when why how
    is are was were do does did can could has have had will would should""".split()


class Experience:
    def __init__(
        self,
        model: str | None = None,
        base_url: str | None = None,
        api_key_env: str | None = None,
        client: Any = None,
        reasoning_tokens: int | None = None,
    ) -> None:
        """By default, the student that it was learned with. OPENAI_API_KEY is read unasked for OpenAI alone."""
        self._strategy, student = EXPERIENCE["strategy"], EXPERIENCE["student"]
        self._prompt, self._model = self._strategy["prompt"], model or student["name"]
        if not (url := str(client.base_url) if client else base_url or student.get("base_url")):
            raise ValueError(f"Give base_url: the address of a server for {self._model}.")
        self._is_openai = url.rstrip("/") == _OPENAI
        variable = api_key_env or ("OPENAI_API_KEY" if self._is_openai else None)
        self._client = client or openai.OpenAI(base_url=url, api_key=os.environ[variable] if variable else "no-key")
        self._image_size = student.get("image_size", 1024)
        self._thinking = student.get("reasoning_tokens", 0) if reasoning_tokens is None else reasoning_tokens
        if self._model != student["name"]:
            warnings.warn(f"This was learned with {student['name']}, so its scores may not hold.", stacklevel=2)

    def answer(self, image: Any, instruction: str) -> str:
        """`image` is a path, bytes or a Pillow image, or a list of them. The answer is "" if it was cut off."""
        images, strategy = self._images(image), self._strategy
        if strategy["name"] == "empirical":
            clear = self._empirical(images, instruction)
            return self._ask(images, self._fill(strategy["synthesis"] or "{clear}", instruction, clear=clear))[0]
        if strategy["name"] == "direct":
            return self._ask(images, instruction)[0]
        combine, sure = strategy["combine"], strategy["sure"]
        weighs = combine == "confidence" or sure is not None
        if not self._is_vague(instruction):
            return self._ask(images, instruction, weighs)[0]
        replies = {} if combine == "rewrite" and not sure else {instruction: self._ask(images, instruction, weighs)}
        if sure and replies[instruction][0] and replies[instruction][1] >= sure:
            return replies[instruction][0]
        rewriters = strategy["rewriters"][: 1 if combine == "rewrite" else None]
        wordings = [instruction] * (combine != "rewrite") + [
            self._rewrite(one, images, instruction) for one in rewriters
        ]
        answers: dict[str, str] = {}
        votes: dict[str, float] = {}
        for wording in wordings:
            if wording not in replies:
                replies[wording] = self._ask(images, wording, weighs)
            if text := replies[wording][0]:
                text = answers.setdefault(" ".join(_words(text)) or text, text)
                votes[text] = votes.get(text, 0) + (replies[wording][1] if combine == "confidence" else 1)
        return max(votes, key=votes.__getitem__, default="")

    def clarify(self, image: Any, instruction: str) -> str:
        """The instruction in clear words. `image` may be None."""
        images, strategy = self._images(image), self._strategy
        if strategy["name"] == "empirical":
            clear = self._empirical(images, instruction)
            alone = not strategy["synthesis"] or _words(clear) == _words(instruction)
            return clear if alone else f"{clear} ({instruction})"
        if strategy["name"] == "direct" or not self._is_vague(instruction):
            return instruction
        return self._rewrite(strategy["rewriters"][0], images, instruction)

    def _is_vague(self, instruction: str) -> bool:
        if not (screen := self._strategy["screen"]):
            return True
        tokens = re.findall(r"\w+|[,']", instruction.lower())
        features = dict.fromkeys([*tokens, *map(" ".join, pairwise(["^", *tokens, "$"]))], 1.0)
        opens = any(word in _OPENERS for word in _words(instruction)[:1])
        features |= {"#bias": 3.0, "#question": 2.0 * opens, "#short": 0.4 * max(0, 7 - len(tokens))}
        return bool(sum(v * screen["weights"].get(name, 0.0) for name, v in features.items()) > screen["threshold"])

    def _empirical(self, images: list[str], instruction: str) -> str:
        text = self._fill(self._strategy["rewrite"], instruction, experience=self._strategy["experience"])
        room = self._strategy["rewrite_tokens"] + len(instruction) // 4
        return self._send([_message("user", text, images)], room)[0] or instruction

    def _rewrite(self, rewriter: dict[str, Any], images: list[str], instruction: str) -> str:
        examples, own = rewriter["examples"], _trigrams(instruction)
        if nearest := rewriter["nearest"]:
            examples = sorted(examples, key=lambda one: _likeness(own, _trigrams(one["instruction"])))[-nearest:]
        texts = [t for one in examples for t in (self._fill(rewriter["template"], one["instruction"]), one["clear"])]
        texts.append(self._fill(rewriter["template"], instruction))
        texts[0] = f"{rewriter['experience']}\n{texts[0]}".lstrip()
        seeing = 0 if nearest else len(texts) - 1
        messages = [
            _message(("user", "assistant")[n % 2], text, images * (n == seeing)) for n, text in enumerate(texts)
        ]
        return self._send(messages, rewriter["max_tokens"] + len(instruction) // 4, stop="\n")[0] or instruction

    def _ask(self, images: list[str], wording: str, weighs: bool = False) -> tuple[str, float]:
        message = _message("user", _fill(self._prompt["template"], instruction=wording), images)
        return self._send([message], self._prompt["max_tokens"], weighs)

    def _fill(self, template: str, instruction: str, **more: str) -> str:
        return _fill(template, instruction=instruction, noun=self._prompt["noun"], **more)

    def _send(self, messages: list[Any], max_tokens: int, weighs: bool = False, stop: str = "") -> tuple[str, float]:
        """The reply's text, and its probability."""
        system = [_message("system", self._prompt["system"], [])] if self._prompt["system"] else []
        body: dict[str, Any] = {"model": self._model, "messages": system + messages}
        body["max_completion_tokens" if self._thinking or self._is_openai else "max_tokens"] = (
            max_tokens + self._thinking
        )
        if not self._thinking:
            body["temperature"] = 0.0
        body |= {"logprobs": True} if weighs else {}
        response = self._client.chat.completions.create(**body)
        choice = (getattr(response, "choices", None) or [None])[0]
        if (
            not choice
            or choice.message.content is None
            or choice.message.refusal
            or choice.finish_reason == "content_filter"
        ):
            raise RuntimeError(f"The endpoint gave no reply: {response!s:.300}")
        if weighs and not (choice.logprobs and choice.logprobs.content is not None):
            raise RuntimeError("This experience needs log-probabilities. Learn one with search.portable=true.")
        text = re.sub(r"(?s)\A\s*<think>.*?(</think>|\Z)", "", choice.message.content).lstrip()
        if stop and stop in text:
            text = text[: text.index(stop)]
        elif choice.finish_reason == "length":
            text = ""
        return text.rstrip(), math.exp(sum(token.logprob for token in choice.logprobs.content)) if weighs else 1.0

    def _images(self, image: Any) -> list[str]:
        listed = [] if image is None else image if isinstance(image, list | tuple) else [image]
        files = (Path(one).read_bytes() if isinstance(one, str | os.PathLike) else one for one in listed)
        return [self._address(one if isinstance(one, bytes) else as_png(one)) for one in files]

    def _address(self, data: bytes) -> str:
        try:
            return data_url(data, self._image_size)
        except ImportError as error:
            if not (bare := bare_image(data)):
                raise RuntimeError(f"This image has to be decoded ({error}). Install pillow and pillow-heif.") from None
            warnings.warn("Without Pillow, a large image is sent at its full size.", stacklevel=2)
            return data_url(data, bare[1])


def _message(role: str, text: str, images: list[str]) -> dict[str, Any]:
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in images), {"type": "text", "text": text}]
    return {"role": role, "content": parts if images else text}


def _fill(template: str, /, **values: str) -> str:
    """In one pass, so that braces in a value stay text. `{name?}` makes the value end in a question mark."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            return match[0]
        return values[match[1]].rstrip("?.! ") + "?" if match[2] else values[match[1]]

    return re.sub(r"\{(\w+)(\??)\}", value, template)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _trigrams(text: str) -> set[str]:
    padded = f" {' '.join(_words(text))} "
    return {padded[at : at + 3] for at in range(len(padded) - 2)}


def _likeness(one: set[str], other: set[str]) -> float:
    return len(one & other) / max(1, len(one | other))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="*")
    parser.add_argument("instruction")
    for option in ("--model", "--base-url", "--api-key-env"):
        parser.add_argument(option)
    given = parser.parse_args()
    experience = Experience(given.model, given.base_url, given.api_key_env)
    print((experience.answer if EXPERIENCE["task"] == "vqa" else experience.clarify)(given.image, given.instruction))


if __name__ == "__main__":
    main()
