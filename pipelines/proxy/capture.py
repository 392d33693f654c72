"""Writes the answered questions about photos to a file, as rows that the other commands read."""

import base64
import logging
import mmap
import os
import threading
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from evaluate.data.chats import LOGGED_REPLY, conversation_columns
from evaluate.data.images import Picture, opened
from evaluate.data.json_rows import torn_row_at
from evaluate.data.records import MAX_ROW
from evaluate.errors import UserError
from evaluate.files import json_lines
from evaluate.messages import Question
from pipelines.proxy.chat import Chat

log = logging.getLogger("pipelines")
FORMAT = 2
_OWNER_ONLY = 0o600


class Capture:
    """One bad row would have the whole file refused, so none is written. Threads may share it."""

    def __init__(self, file: Path) -> None:
        if file.suffix != ".jsonl":
            raise UserError(f"capture={file} is written as JSON Lines. End its name in .jsonl.")
        file.parent.mkdir(parents=True, exist_ok=True)
        self.file = file
        self._lock = threading.Lock()
        with open(file, "a+b", opener=_for_owner) as stream:
            if stream.tell():
                _end_last_line(file, stream)
        file.chmod(_OWNER_ONLY)

    def add(self, chat: Chat, question: Question, reply: str, handling: str) -> None:
        """The file is opened for each row, so that it can be moved away while the proxy runs."""
        row: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "instruction": question.instruction,
            LOGGED_REPLY: reply,
            "handling": handling,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "capture_format": FORMAT,
        }
        if chat.is_private:
            row["private"] = True
        try:
            checked = Question.at_end_of(chat.decoded(chat.turns))
        except ValueError as error:
            log.warning("A request is not captured, since %s", error)
            return
        assert checked is not None
        without_images = conversation_columns(checked, lambda _: None)
        if len(json_lines([row, without_images])) > MAX_ROW // 2:
            log.warning("A request is not captured, since its conversation is too long for a row.")
            return
        row |= without_images
        row["image"] = [_data_url(image) for image in checked.images]  # also those of `last_turns`
        row["history"] = [turn.message(_data_url) for turn in checked.history]
        try:
            self._append(json_lines([row]).encode())
        except OSError as error:
            log.warning("A request is not captured, since %s cannot be written (%s).", self.file, error.strerror)

    def _append(self, line: bytes) -> None:
        """Writes all of a line or, on a full disk, none of it."""
        with self._lock, open(self.file, "ab", buffering=0, opener=_for_owner) as stream:
            size = stream.tell()
            try:
                while line:
                    written = stream.write(line)
                    line = line[written:]
            except OSError:
                stream.truncate(size)
                raise


def _end_last_line(file: Path, stream: BinaryIO) -> None:
    """A kill can leave a part of a row, to which the next one would be joined."""
    with mmap.mmap(stream.fileno(), 0) as data:
        is_ended = data[-1:] == b"\n"
        torn = torn_row_at(data)
    if torn is not None:
        log.warning("The last line of %s is removed, since serve was stopped while it wrote it.", file)
        stream.truncate(torn)
    elif not is_ended:
        stream.write(b"\n")


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, _OWNER_ONLY)


def _data_url(picture: Picture) -> str:
    """Writes a photo as a data: URL. It keeps its own bytes, by whose hash it is known in other data."""
    data = picture.read()
    with opened(data) as image:
        kind = image.get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
