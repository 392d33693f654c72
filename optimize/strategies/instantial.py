"""Visual-O1 with instantial experience: the model reasons about each instruction, and reflects as it goes."""

from pydantic import Field

from evaluate.messages import Question
from evaluate.models.protocol import Turn
from evaluate.words import words
from optimize.prompts import fill, prompt
from optimize.strategies.protocol import DISAMBIGUATOR, Dialogue
from optimize.strategies.reasoning import Reasoning, Thought, final_answer, last_sentence, reward, tagged

_SURE = 0.95
"""A reward of at least this ends the reasoning."""
_TURNS_PER_STEP = 4
"""A step is a request to reason, the reasoning, a request to reflect, and the reflection."""


class Instantial(Reasoning):
    """Reasoning, reflection, reward and synthesis in one reply, as the paper runs it.

    The synthesis is a second call where that reply has no answer, or is another model's.
    """

    max_tokens: int = Field(768, ge=1)
    budget: int = Field(10, ge=1)
    explicit: bool = False
    """Appendix G.1: the reply states the clear instruction before its answer."""
    synthesis: bool = True
    """Without it, the last sentence of the reasoning is the answer."""
    reflection: bool = True
    """Without reasoning and reflection, only the synthesis is asked for."""

    async def think(self, question: Question, dialogue: Dialogue) -> Thought:
        parts = {"steps": self.reflection, "clear": self.explicit, "answer": self.synthesis}
        rules = [prompt(f"instantial_{name}") for name, used in parts.items() if used]
        template = "\n".join([*rules, "", "{framed}"])
        return await self._open(template, question, "reasoning", dialogue, budget=str(self.budget))

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        thought = await self.think(question, dialogue)
        clear = tagged(thought.text, "clear_instruction", thought.cut_off) if self.explicit else None
        dialogue.unparsed |= self.explicit and not clear
        return clear or await self._restate(thought, question, dialogue)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        thought = await self.think(question, dialogue)
        found = final_answer(thought.text, thought.cut_off)
        if not self.synthesis:
            if found:
                return found
            return "" if thought.cut_off else last_sentence(thought.text)
        if found and DISAMBIGUATOR not in dialogue.helpers:
            return found
        dialogue.unparsed |= not found
        return await self._conclude(thought, question, dialogue)


class InstantialTurns(Reasoning):
    """Does what `Instantial` does, in separate calls. The conversation is the experience (equation 5)."""

    max_tokens: int = Field(96, ge=1)
    budget: int = Field(10, ge=1)
    synthesis: bool = True
    reflection: bool = True

    @property
    def max_calls(self) -> int:
        return 2 * self.budget + 1

    async def think(self, question: Question, dialogue: Dialogue) -> Thought:
        """It ends early on a full reward, or on a step that only repeats an earlier one."""
        thought = await self._open(prompt("turns_first"), question, "reasoning", dialogue, budget=str(self.budget))
        steps = []
        for left in reversed(range(self.budget)):
            if words(thought.text) in steps or not self.reflection:
                break
            steps.append(words(thought.text))
            turn = Turn("user", prompt("turns_reflect"))
            thought = await self._go_on(thought, turn, "reflection", dialogue)  # equation 4
            score = reward(thought.text)
            dialogue.unparsed |= score is None
            if (score or 0) >= _SURE or not left:
                break
            turn = Turn("user", fill(prompt("turns_next"), budget=str(left)))
            thought = await self._go_on(thought, turn, "reasoning", dialogue)  # equation 3
        return thought

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        if not self.reflection:
            return await dialogue.text("answer", self.prompt.request(question))
        thought = await self.think(question, dialogue)
        if self.synthesis:
            return await self._conclude(thought, question, dialogue)  # equation 7
        reasonings = thought.turns[1::_TURNS_PER_STEP]
        last = reasonings[-1].text
        return final_answer(last) or last_sentence(last)
