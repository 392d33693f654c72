"""Follow-up differential descriptions (Esfandiarpoor and Bach), as Visual-O1 adapts them."""

import re
from dataclasses import replace
from itertools import combinations

from pydantic import Field

from evaluate.messages import Question
from evaluate.models.lockstep import gather
from evaluate.models.protocol import Request, Turn
from optimize.prompts import fill, prompt
from optimize.strategies.protocol import DISAMBIGUATOR, Dialogue
from optimize.strategies.reasoning import Reasoning, Thought

_NAME_WORDS = 5
"""An item with more words is a remark, and no name of an object."""
_INTRODUCTION = re.compile(r"^[^,\n]*?(:|\bare\b)")
_SEPARATOR = re.compile(r"[,;\n]|\band\b|\b\d+[.)]\s")


def named_objects(reply: str, cut_off: bool) -> list[str]:
    """Returns the distinct items of a list, whether it has commas, numbers or bullets."""
    items = _SEPARATOR.split(_INTRODUCTION.sub("", reply))
    whole = items[:-1] if cut_off else items
    names = [re.split(r":| - ", item.strip(" -*"))[0].strip(" *.\"'").lower() for item in whole]
    return list(dict.fromkeys(name for name in names if 0 < len(name.split()) <= _NAME_WORDS))


class Fudd(Reasoning):
    max_tokens: int = Field(48, ge=1)
    objects: int = Field(5, ge=2)

    @property
    def max_calls(self) -> int:
        pairs = self.objects * (self.objects - 1) // 2
        return 2 + pairs

    async def think(self, question: Question, dialogue: Dialogue) -> Thought:
        """Names the objects, and asks how each pair differs. The thought's reply holds those differences."""
        found = await self._open(prompt("fudd_objects"), question, "objects", dialogue, count=str(self.objects))
        names = named_objects(found.text, found.cut_off)[: self.objects]
        dialogue.unparsed |= len(names) < 2

        async def difference(first: str, second: str) -> str:
            text = fill(prompt("fudd_pair"), first=first, second=second)
            request = Request(self.prompt.chat(question, text), self.max_tokens, stop=("\n",))
            return await dialogue.text("difference", request, DISAMBIGUATOR)

        notes = await gather(difference(*pair) for pair in combinations(names, 2))
        told_apart = Turn("assistant", " ".join(dict.fromkeys(filter(None, notes))) or found.text)
        return replace(found, turns=(found.turns[0], told_apart), cut_off=False)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        notes = (await self.think(question, dialogue)).text
        informed = replace(question, before=f"Notes on the image: {notes}\n{question.before}")
        return await dialogue.text("answer", self.prompt.request(informed))
