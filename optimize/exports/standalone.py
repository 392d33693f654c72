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
from evaluate.models.thoughts import without_thoughts
from evaluate.words import words
from optimize.prompts import fill
from optimize.strategies.parts.few_shot import similarity
from optimize.strategies.parts.gates import vagueness_features
from optimize.strategies.parts.rules import by_rule, matching, notes

LESSONS: list[Any] = []
PROMPT: dict[str, Any] = {}
PARTS: dict[str, Any] = {}
MODELS: dict[str, Any] = {}


def _client(base_url: str, settings: dict[str, Any]) -> Any:
    """OpenAI's key goes only to OpenAI. Any other endpoint gets a key only where `api_key_env` names one."""
    variable = settings.get("api_key_env")
    if not variable and base_url == "https://api.openai.com/v1":
        variable = "OPENAI_API_KEY"
    options: dict[str, Any] = {"api_key": os.environ[variable] if variable else "no-key", "max_retries": 5}
    if settings.get("api_version") and not base_url.endswith("/v1"):
        return openai.AzureOpenAI(azure_endpoint=base_url, api_version=settings["api_version"], **options)
    return openai.OpenAI(base_url=base_url, **options)


class ChatModel:
    def __init__(self, name: str, base_url: str | None = None, client: Any = None, **settings: Any) -> None:
        if not (client or base_url):
            raise ValueError(f"Give base_url: the address of a server for {name}.")
        self.client: Any = client or _client(str(base_url), settings)
        self.name = name
        self.settings = settings
        self.limit = "max_tokens"
        self.room = settings.get("reasoning_tokens", 0)
        own = {key: settings[key] for key in ("reasoning_effort", "repetition_penalty") if settings.get(key)}
        self.parameters = {"temperature": 0.0, **own, **(settings.get("extra_body") or {})}

    def ask(
        self, messages: list[Any], max_tokens: int, logprobs: bool = False, one_line: bool = False
    ) -> tuple[str, float]:
        """Returns the reply, which is "" if it was cut off, and its probability."""
        body = {self.limit: max_tokens + self.room, **self.parameters}
        if logprobs:
            body["logprobs"] = True
        try:
            choice = self.client.chat.completions.create(model=self.name, messages=messages, extra_body=body).choices[0]
        except openai.OpenAIError as error:  # a model that reasons takes neither max_tokens nor a temperature
            if "max_completion_tokens" in str(error) and self.limit == "max_tokens":
                self.limit = "max_completion_tokens"
                self.room = self.room or 4096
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
        """Sends it upright, scaled down, and without metadata, which can hold the place where it was taken."""
        if isinstance(image, Image.Image):
            image = _encoded(_on_white(image), "PNG", compress_level=1)
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
        side = self.settings.get("image_size", 1024)
        photo = Image.open(io.BytesIO(data))
        untouched = without_metadata(photo, data) if max(photo.size) <= side else None
        return {"type": "image_url", "image_url": {"url": as_address(untouched or _scaled_down(photo, side))}}


def _scaled_down(photo: Image.Image, side: int) -> bytes:
    width, height = photo.size
    share = min(1, side / max(width, height))
    photo.draft(None, (math.ceil(width * share), math.ceil(height * share)))  # a JPEG can be decoded smaller
    resampling = Image.Resampling.LANCZOS if photo.size == (width, height) else Image.Resampling.HAMMING
    scaled = _on_white(photo)
    scaled.thumbnail((side, side), resampling)
    return _encoded(scaled, "JPEG", quality=90)


def _encoded(photo: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    photo.save(file, kind, **options)
    return file.getvalue()


def _on_white(photo: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(photo).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


class Query:
    """One request on its way to the model: in the frame, after a rewrite if the experience has one."""

    def __init__(self, models: dict[str, ChatModel], images: list[Any], instruction: str, history: Any) -> None:
        self.models = models
        self.student = models["student"]
        self.instruction = instruction
        self.history = [turn | {"content": self._scaled(turn["content"])} for turn in history]
        shown = [[part for part in turn["content"] or () if "image_url" in part] for turn in self.history]
        latest: list[Any] = next((photos for photos in reversed(shown) if photos), [])
        self.photos = [self.student.photo(image) for image in images if image is not None] or latest
        self.new_photos = [] if self.photos == latest else self.photos
        self.template = PROMPT["template"]
        self.synthesis = PARTS["synthesis"]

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
        url = content.get("image_url", {}).get("url", "") if isinstance(content, dict) else ""
        if url.startswith("data:"):
            scaled = self.student.photo(base64.b64decode(url.partition(",")[2]))
            return content | {"image_url": content["image_url"] | scaled["image_url"]}
        return content


class WithLessons(Query):
    def wording(self) -> str:
        """Returns the wording to answer, and puts the lessons that the model is to read before the frame."""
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
            label = PARTS["maps"].get(lesson, {}).get(" ".join(words(answer)))
            if label in labels:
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
        gate = PARTS["vagueness"]
        if not gate:
            return True
        features = vagueness_features(self.instruction, bool(self.earlier), gate["by_character"])
        return bool(sum(value * gate["weights"].get(name, 0) for name, value in features.items()) > gate["threshold"])

    def wording(self) -> str:
        return super().wording() if self.is_vague() else self.instruction

    def answer(self) -> str:
        answer_to = functools.cache(self.answer_to)
        wordings = [self.instruction]
        if self.is_vague() and PARTS["rewriters"]:
            is_sure = PARTS["unsure_below"] and answer_to(self.instruction)[1] >= PARTS["unsure_below"]
            if not is_sure:
                rewrites = [self.rewritten(part) for part in PARTS["rewriters"]]
                wordings = [self.instruction, *rewrites] if PARTS["keep_original"] else rewrites
        answers = [answer_to(wording) for wording in wordings]
        return _most_voted(answers) if PARTS["vote"] else answers[0][0]

    def rewritten(self, part: dict[str, Any]) -> str:
        if "examples" not in part:
            return super().rewritten(part)

        def asked(earlier: str, instruction: str) -> dict[str, Any]:
            return self.turn(earlier + fill(part["template"], instruction=instruction, noun=PROMPT["noun"]), [])

        turns = []
        for example in self.shown(part):
            turns.append(asked(example["earlier"], example["instruction"]))
            turns.append({"role": "assistant", "content": example["clear"]})
        turns.append(asked(self.quoted_history(), self.instruction))
        turns[0]["content"] = f"{part['experience']}\n{turns[0]['content']}".lstrip()
        is_blind = (part["follow_ups_by_text"] and self.earlier) or part.get("with_image") is False
        with_photos = 0 if part["nearest"] else -1
        turns[with_photos] = self.turn(turns[with_photos]["content"], [] if is_blind else self.photos)
        system = [turn for turn in self.history if turn["role"] in ("system", "developer")]
        length = 2 * len(self.instruction) if part["by_character"] else len(self.instruction) // 4
        model = self.models["disambiguator" if "with_image" in part else "student"]
        rewrite, _ = model.ask(self.with_system([*system, *turns]), part["max_tokens"] + length, one_line=True)
        return rewrite or self.instruction

    def shown(self, part: dict[str, Any]) -> list[Any]:
        """Picks the examples: the nearest, or all. Those of the request's own kind, follow-up or not, may go first."""
        examples: list[Any] = part["examples"]
        alike = [one for one in examples if part["follow_ups_by_text"] and bool(one["earlier"]) == bool(self.earlier)]
        if not part["nearest"]:
            return alike or examples
        near = functools.partial(similarity, self.instruction, by_character=part["by_character"])
        return sorted(examples, key=lambda one: (one in alike, near(one["instruction"])))[-part["nearest"] :]

    def quoted_history(self) -> str:
        quoted = ""
        for turn in self.earlier:
            parts = turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}]
            said = "\n".join(filter(None, (one.get("text") for one in parts)))
            quoted += f"Earlier, the {turn['role']}: {said}\n"
        return quoted


def _most_voted(answers: list[tuple[str, float]]) -> str:
    """Answers with the same words vote together, and the earlier one wins a tie."""
    first_texts: dict[str, str] = {}
    votes: dict[str, float] = {}
    for text, probability in answers:
        if text:
            first = first_texts.setdefault(" ".join(words(text)) or text, text)
            votes[first] = votes.get(first, 0) + (probability if PARTS["vote"] == "confidence" else 1)
    return max(votes, key=votes.__getitem__, default="")


class Experience:
    def __init__(self, model: str | None = None, base_url: str | None = None, **settings: Any) -> None:
        """It uses the models in MODELS by default. `settings` may hold their keys, `client` and `api_key_env`."""
        disambiguator = settings.pop("disambiguator", None) or {}
        student = {key: value for key, value in ({"name": model, "base_url": base_url} | settings).items() if value}
        given = {"student": student, "disambiguator": disambiguator}
        self.models = {role: ChatModel(**own | given[role]) for role, own in MODELS.items()}

    def answer(self, image: Any, instruction: str, history: Any = ()) -> str:
        """`image` is a path, bytes or a Pillow image, or a list of them. `history` holds OpenAI's messages."""
        return self._request(image, instruction, history).answer()

    def clarify(self, image: Any, instruction: str, history: Any = ()) -> str:
        """Returns the instruction in clear words, for a segmenter, an agent or a generator of your own."""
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
    images = given.pop("image")
    instruction = given.pop("instruction")
    try:
        experience = Experience(**given)
        respond = experience.answer if PARTS["task"] == "vqa" else experience.clarify
        print(respond(images, instruction))
    except (RuntimeError, ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
