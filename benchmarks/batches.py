"""Sorts the relay's requests into batches, each of which one reader can answer without learning from another prompt."""

import base64
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

MOST_PHOTOS = 60
_ROW_TEXTS = ("instruction", "sent", "caption_0", "caption_1")
_FIXED_FROM = 10
"""A text that so many rows share is a fixed instruction, and says nothing about one row."""
_PHOTOS_OF_A_ROW = 2
_SHORTEST_REPLY = 4
"""In words. A shorter reply, such as a label, may also be part of a prompt."""
_BLANK = "§"
_TASK = """\
# Requests to answer

You are a vision-language model behind an API. Below are {count} separate requests. Answer each as if it were
the only one: look at its images, follow its text, and write just the reply that its sender would get. Take nothing
from one request to another. Open no file but this one and its images.

Write the replies to {file}, as one JSON object from each request's number to its reply, a string.
"""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[str | bytes, ...]
    """Texts and images, in their order."""


@dataclass(frozen=True, slots=True)
class Asked:
    """One request, without its settings."""

    messages: tuple[Message, ...]
    is_for_the_teacher: bool

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Asked":
        messages = tuple(Message(message["role"], _parts(message["content"])) for message in body["messages"])
        return cls(messages, is_for_the_teacher=body["model"] == "teacher")

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @property
    def photos(self) -> list[str]:
        images = [part for message in self.messages for part in message.parts if isinstance(part, bytes)]
        return [hashlib.sha256(image).hexdigest() for image in images]

    @property
    def text(self) -> str:
        lines = []
        for message in self.messages:
            lines.append(f"[{message.role}]")
            lines += [part if isinstance(part, str) else "[image]" for part in message.parts]
        return "\n".join(lines)


def _parts(content: str | list[dict[str, Any]]) -> tuple[str | bytes, ...]:
    if isinstance(content, str):
        return (content,)
    return tuple(part["text"] if "text" in part else _image_bytes(part["image_url"]["url"]) for part in content)


def _image_bytes(address: str) -> bytes:
    return base64.b64decode(address.partition(",")[2])


class Sorter:
    """Two requests have the same prompt if they differ only in a row's own words and the student's earlier replies."""

    def __init__(self, files: Sequence[Path]) -> None:
        """Of the rows in the files, it reads the requests and never the references."""
        owners: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for file in files:
            for number, line in enumerate(file.read_text().splitlines()):
                row = json.loads(line)
                for text in (_bare(row[name]) for name in _ROW_TEXTS if name in row):
                    owners[text] = f"{file} {number}"
                    counts[text] += 1
        self._owners = {text: owner for text, owner in owners.items() if counts[text] < _FIXED_FROM}
        self._row_texts = _any_of(self._owners)
        self._replies: dict[str, set[str]] = {}
        """What the student has said about each photo, whole and line by line."""

    def note_reply(self, photos: Sequence[str], reply: str) -> None:
        lines = reply.splitlines()
        after_a_title = [line.partition(": ")[2] for line in lines]
        for photo in photos:
            self._replies.setdefault(photo, set()).update(map(_bare, [reply, *lines, *after_a_title]))

    def _prompts(self, requests: Sequence[Asked]) -> dict[Asked, str]:
        """A prompt's examples may happen to match a reply, so replies are blanked only where a text is unique."""
        counts = Counter(asked.text for asked in requests)
        prompts = {}
        for asked in requests:
            if asked.is_for_the_teacher:  # which is shown references
                prompts[asked] = asked.key
            elif counts[asked.text] > 1:
                prompts[asked] = self._without_the_rows_words(asked.text)
            else:
                prompts[asked] = self._without_the_rows_words(self._without_replies(asked))
        return prompts

    def _without_replies(self, asked: Asked) -> str:
        said = {reply for photo in asked.photos for reply in self._replies.get(photo, ())}
        return _any_of(reply for reply in said if len(reply.split()) >= _SHORTEST_REPLY).sub(_BLANK, asked.text)

    def _without_the_rows_words(self, text: str) -> str:
        text = self._row_texts.sub(_BLANK, text)
        text = re.sub(r"\b\d+\b", _BLANK, text)  # such as how many regions a photo has
        return re.sub(rf"{_BLANK}[{_BLANK}\W]*", _BLANK, text)

    def batches(self, requests: Sequence[Asked]) -> list[list[Asked]]:
        """Each has one prompt, and no two requests about the same photo or row."""
        prompts = self._prompts(requests)
        counts = Counter(asked.text for asked in requests)
        subjects = {asked: self._subjects(asked, counts[asked.text]) for asked in requests}

        def fits(asked: Asked, batch: Sequence[Asked]) -> bool:
            has_room = sum(len(one.photos) for one in (asked, *batch)) <= MOST_PHOTOS
            return has_room and all(subjects[asked].isdisjoint(subjects[other]) for other in batch)

        by_prompt: dict[str, list[list[Asked]]] = {}
        for asked in sorted(requests, key=lambda asked: asked.key):  # a file's order may show its labels
            batches = by_prompt.setdefault(prompts[asked], [])
            batch = next((batch for batch in batches if fits(asked, batch)), None)
            if batch is None:
                batches.append([asked])
            else:
                batch.append(asked)
        return [batch for batches in by_prompt.values() for batch in batches]

    def _subjects(self, asked: Asked, requests_with_its_text: int) -> set[str]:
        """Its photos and its row. Any examples come before the row's own words."""
        if requests_with_its_text > _PHOTOS_OF_A_ROW:  # so any row's words are in it by chance
            return set(asked.photos)
        last_text = self._row_texts.findall(asked.text)[-1:]
        return {*asked.photos, *(self._owners[text] for text in last_text)}


def _bare(text: str) -> str:
    return text.strip(' \n"*.?!')


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)")


def write_batch(batch: Sequence[Asked], folder: Path) -> None:
    """The images become PNG files under neutral names. `task.md` is written last, and says what to do."""
    folder.mkdir(parents=True)
    lines = [_TASK.format(count=len(batch), file=folder / "replies.json")]
    for number, asked in enumerate(batch, 1):
        lines.append(f"\n======== Request {number} ========")
        images = 0
        for message in asked.messages:
            lines.append(f"[{message.role}]")
            for part in message.parts:
                if isinstance(part, str):
                    lines.append(part)
                    continue
                images += 1
                file = folder / f"{number}-{images}.png"
                Image.open(io.BytesIO(part)).convert("RGB").save(file, compress_level=1)
                lines.append(f"[image: {file}]")
    (folder / "task.md").write_text("\n".join(lines) + "\n")
