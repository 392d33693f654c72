"""A frozen Visual-O1 experience, for any OpenAI-compatible chat endpoint. It needs `openai` and Pillow.

python THIS_FILE photo.jpg "the far one, what shade" --model NAME --base-url http://localhost:8000/v1

from THIS_MODULE import Experience
Experience(model="NAME", base_url="http://localhost:8000/v1").answer("photo.jpg", "the far one, what shade")
"""

import argparse
import base64
import functools
import io
import json
import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import openai
from PIL import Image, ImageOps

from evaluate.data.images import as_address, without_metadata
from evaluate.models.completions import without_thoughts
from evaluate.words import words
from optimize.prompts import fill
from optimize.strategies.parts.few_shot import similarity
from optimize.strategies.parts.gates import vagueness_features
from optimize.strategies.parts.rules import by_rule, matching, notes

LESSONS: list[Any] = []
PROMPT: dict[str, Any] = {}
PARTS: dict[str, Any] = {}
MODELS: dict[str, Any] = {}


class ChatModel:
    def __init__(self, name: str, base_url: str | None = None, client: Any = None, **settings: Any) -> None:
        if not (client or base_url):
            raise ValueError(f"Give base_url: the address of a server for {name}.")
        variable = settings.get("api_key_env") or "OPENAI_API_KEY" * (base_url == "https://api.openai.com/v1")
        options: dict[str, Any] = {"api_key": os.environ[variable] if variable else "no-key", "max_retries": 5}
        if (version := settings.get("api_version")) and base_url and not base_url.endswith("/v1"):
            client = client or openai.AzureOpenAI(azure_endpoint=base_url, api_version=version, **options)
        self.client: Any = client or openai.OpenAI(base_url=base_url, **options)
        self.name, self.settings = name, settings
        self.limit, self.room = "max_tokens", settings.get("reasoning_tokens", 0)
        own = {key: settings[key] for key in ("reasoning_effort", "repetition_penalty") if settings.get(key)}
        self.parameters = {"temperature": 0.0, **own, **(settings.get("extra_body") or {})}

    def ask(
        self, messages: list[Any], max_tokens: int, logprobs: bool = False, one_line: bool = False
    ) -> tuple[str, float]:
        """The reply, which is "" if it was cut off, and its probability."""
        body = {self.limit: max_tokens + self.room, **self.parameters, **({"logprobs": True} if logprobs else {})}
        try:
            choice = self.client.chat.completions.create(model=self.name, messages=messages, extra_body=body).choices[0]
        except openai.OpenAIError as error:  # a model that reasons takes neither max_tokens nor a temperature
            if "max_completion_tokens" in str(error) and self.limit == "max_tokens":
                self.limit, self.room = "max_completion_tokens", self.room or 4096
            elif "temperature" not in str(error) or self.parameters.pop("temperature", None) is None:
                raise RuntimeError(str(error)) from error
            return self.ask(messages, max_tokens, logprobs, one_line)
        if choice.message.content is None or (logprobs and not choice.logprobs):
            raise RuntimeError(f"{self.name} gave no text, or no log-probabilities: {choice}")
        text = without_thoughts(choice.message.content)[1].strip()
        if choice.finish_reason == "length" and not (one_line and "\n" in text):
            return "", 0
        logprob = sum(token.logprob for token in choice.logprobs.content) if logprobs else 0
        return text.partition("\n")[0].strip() if one_line else text, math.exp(logprob)

    def photo(self, image: Any) -> dict[str, Any]:
        """Upright, scaled down, and without metadata, which can hold the place where it was taken."""
        if isinstance(image, Image.Image):
            _on_white(image).save(file := io.BytesIO(), "PNG", compress_level=1)
            image = file.getvalue()
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
        side = self.settings.get("image_size", 1024)
        size = (photo := Image.open(io.BytesIO(data))).size
        if not (sent := max(size) <= side and without_metadata(photo, data)):
            photo.draft(None, (math.ceil(size[0] * (share := min(1, side / max(size)))), math.ceil(size[1] * share)))
            resampling = Image.Resampling.LANCZOS if photo.size == size else Image.Resampling.HAMMING
            scaled = _on_white(photo)
            scaled.thumbnail((side, side), resampling)
            scaled.save(file := io.BytesIO(), "JPEG", quality=90)
            sent = file.getvalue()
        return {"type": "image_url", "image_url": {"url": as_address(sent)}}


def _on_white(photo: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(photo).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


class Query:
    """One request on its way to the model: in the frame, after a rewrite if the experience has one."""

    def __init__(self, models: dict[str, ChatModel], images: list[Any], instruction: str, history: Any) -> None:
        self.models, self.student, self.instruction = models, models["student"], instruction
        self.history = [turn | {"content": self._scaled(turn["content"])} for turn in history]
        shown = [[part for part in turn["content"] or () if "image_url" in part] for turn in self.history]
        latest: list[Any] = next((photos for photos in reversed(shown) if photos), [])
        self.photos = [self.student.photo(image) for image in images if image is not None] or latest
        self.new_photos = [] if self.photos == latest else self.photos
        self.template, self.synthesis = PROMPT["template"], PARTS["synthesis"]

    def wording(self) -> str:
        return self.rewritten(PARTS["rewriters"][0]) if PARTS["rewriters"] else self.instruction

    def answer(self) -> str:
        return self.answer_to(self.wording())[0]

    def clarify(self) -> str:
        clear = self.wording()
        return f"{clear} ({self.instruction})" if self.synthesis and words(clear) != words(self.instruction) else clear

    def answer_to(self, wording: str) -> tuple[str, float]:
        if self.synthesis and (self.synthesis["always"] or wording != self.instruction):
            wording = fill(self.synthesis["template"], clear=wording, instruction=self.instruction, noun=PROMPT["noun"])
        turn = self.turn(fill(self.template, instruction=wording), self.new_photos)
        return self.student.ask(self.with_system([*self.history, turn]), PROMPT["max_tokens"], PARTS["logprobs"])

    def rewritten(self, part: dict[str, Any]) -> str:
        text = fill(part["template"], experience=part["experience"], instruction=self.instruction)
        turns = self.with_system([*self.history, self.turn(text, self.new_photos)])
        return self.student.ask(turns, part["max_tokens"] + len(self.instruction) // 4)[0] or self.instruction

    def turn(self, text: str, photos: list[Any]) -> dict[str, Any]:
        return {"role": "user", "content": [*photos, {"type": "text", "text": text}] if photos else text}

    def with_system(self, turns: list[Any]) -> list[Any]:
        has_own = any(turn["role"] in ("system", "developer") for turn in turns)
        return turns if has_own or not PROMPT["system"] else [{"role": "system", "content": PROMPT["system"]}, *turns]

    def _scaled(self, content: Any) -> Any:
        if isinstance(content, list):
            return list(map(self._scaled, content))
        if isinstance(content, dict) and (url := content.get("image_url", {}).get("url", "")).startswith("data:"):
            scaled = self.student.photo(base64.b64decode(url.partition(",")[2]))
            return content | {"image_url": content["image_url"] | scaled["image_url"]}
        return content


class WithLessons(Query):
    def wording(self) -> str:
        """Also puts the lessons that the model is to read before the frame."""
        part: Any = SimpleNamespace(**PARTS["lessons"], lessons=[SimpleNamespace(**one) for one in LESSONS])
        applied = told = matching(part, self.instruction)
        wording = self.instruction
        meanings = [one for one in applied if one.is_a_meaning]
        if part.way == "prompt":
            told = part.lessons
        elif part.way == "rule":
            wording, told, applied = by_rule(part, self.instruction)
        elif part.way == "call":
            told = [one for one in applied if one not in meanings]
        if part.way == "call" and meanings:
            self.synthesis = part.synthesis
            wording = self.rewritten(part.rewriter | {"experience": notes(meanings)})
        self.template = notes(told) + PROMPT["template"]
        if part.before_photos and told:
            self.template = PROMPT["template"]
            self.new_photos = [{"type": "text", "text": notes(told).strip()}, *self.new_photos]
        self.told = [one.text for one in told if one in applied]
        self.labels = {one.id: one.labels for one in applied if one.labels}
        return wording if meanings or self.labels else super().wording()

    def answer(self) -> str:
        """A map turns the model's words into the users' label."""
        answer = super().answer()
        for lesson, labels in self.labels.items():
            if (label := PARTS["maps"].get(lesson, {}).get(" ".join(words(answer)))) in labels:
                return str(label)
        return answer

    def clarify(self) -> str:
        clear = super().clarify()
        return f"{clear} ({' '.join(self.told)})" if self.told else clear


class WithExamples(Query):
    """It rewrites a request that looks vague, and may weigh the answers to several wordings."""

    @property
    def earlier(self) -> list[Any]:
        return [one for one in self.history if one["role"] == "user" or (one["role"] == "assistant" and one["content"])]

    def is_vague(self) -> bool:
        if not (gate := PARTS["vagueness"]):
            return True
        features = vagueness_features(self.instruction, bool(self.earlier), gate["by_character"])
        return bool(sum(value * gate["weights"].get(name, 0) for name, value in features.items()) > gate["threshold"])

    def wording(self) -> str:
        return super().wording() if self.is_vague() else self.instruction

    def answer(self) -> str:
        answer_to, unsure, wordings = functools.cache(self.answer_to), PARTS["unsure_below"], [self.instruction]
        if self.is_vague() and PARTS["rewriters"] and not (unsure and answer_to(self.instruction)[1] >= unsure):
            wordings = wordings * PARTS["keep_original"] + [self.rewritten(one) for one in PARTS["rewriters"]]
        answers, votes = list(map(answer_to, wordings)), dict[str, list[Any]]()
        for text, probability in (one for one in answers if one[0] and PARTS["vote"]):
            vote = votes.setdefault(" ".join(words(text)) or text, [text, 0])
            vote[1] += probability if PARTS["vote"] == "confidence" else 1
        return str(max(votes.values(), key=lambda vote: vote[1], default=answers[0])[0])

    def rewritten(self, part: dict[str, Any]) -> str:
        if "examples" not in part:
            return super().rewritten(part)
        examples, by_text, quoted = part["examples"], part["follow_ups_by_text"], ""
        alike = [one for one in examples if by_text and bool(one["earlier"]) == bool(self.earlier)]
        if part["nearest"]:
            near = functools.partial(similarity, self.instruction, by_character=part["by_character"])
            examples = sorted(examples, key=lambda one: (one in alike, near(one["instruction"])))[-part["nearest"] :]
        for turn in self.earlier:
            parts = turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}]
            said = "\n".join(filter(None, (one.get("text") for one in parts)))
            quoted += f"Earlier, the {turn['role']}: {said}\n"
        own, turns = {"earlier": quoted, "instruction": self.instruction, "clear": ""}, list[Any]()
        for one in [*(examples if part["nearest"] else alike or examples), own]:
            asked = one["earlier"] + fill(part["template"], instruction=one["instruction"], noun=PROMPT["noun"])
            turns += [self.turn(asked if turns else f"{part['experience']}\n{asked}".lstrip(), [])]
            turns += [{"role": "assistant", "content": one["clear"]}] * (one is not own)
        at, is_blind = 0 if part["nearest"] else -1, (by_text and self.earlier) or part.get("with_image") is False
        turns[at] = self.turn(turns[at]["content"], [] if is_blind else self.photos)
        turns = self.with_system([*(turn for turn in self.history if turn["role"] in ("system", "developer")), *turns])
        room = part["max_tokens"] + (2 * len(self.instruction) if part["by_character"] else len(self.instruction) // 4)
        model = self.models["disambiguator" if "with_image" in part else "student"]
        return model.ask(turns, room, one_line=True)[0] or self.instruction


class Experience:
    def __init__(self, model: str | None = None, base_url: str | None = None, **settings: Any) -> None:
        """By default, the models in MODELS. `settings` may hold `client`, `api_key_env`, and keys like those."""
        given = {"disambiguator": settings.pop("disambiguator", None) or {}}
        given["student"] = {key: one for key, one in ({"name": model, "base_url": base_url} | settings).items() if one}
        self.models = {role: ChatModel(**own | given[role]) for role, own in MODELS.items()}

    def answer(self, image: Any, instruction: str, history: Any = ()) -> str:
        """`image` is a path, bytes or a Pillow image, or a list of them. `history` holds OpenAI's messages."""
        return self._request(image, instruction, history).answer()

    def clarify(self, image: Any, instruction: str, history: Any = ()) -> str:
        """The instruction in clear words, for a segmenter, an agent or a generator of your own."""
        return self._request(image, instruction, history).clarify()

    def _request(self, image: Any, instruction: str, history: Any) -> Query:
        return Query(self.models, image if isinstance(image, list) else [image], instruction, history or ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="*")
    parser.add_argument("instruction")
    for option in ("--model", "--base-url", "--api-key-env", "--api-version", "--disambiguator"):
        parser.add_argument(option, type=json.loads if option == "--disambiguator" else str)
    given = vars(parser.parse_args())
    request = given.pop("image"), given.pop("instruction")
    try:
        print(getattr(Experience(**given), "answer" if PARTS["task"] == "vqa" else "clarify")(*request))
    except (RuntimeError, ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
