"""Description then Decision (Wu et al.): say what the image shows that matters, and only then decide."""

from dataclasses import replace

from evaluate.messages import Question
from evaluate.tasks.choices import chosen
from optimize.prompts import prompt
from optimize.strategies.protocol import DECIDER, DISAMBIGUATOR, Dialogue
from optimize.strategies.reasoning import Reasoning, Thought, final_answer, inert, last_sentence


def _decision(thought: Thought, question: Question, dialogue: Dialogue) -> str:
    """The paper allows no further turn, so a reply that marks no answer has only its last sentence to offer."""
    if found := final_answer(thought.text, thought.cut_off):
        return found
    last = "" if thought.cut_off else last_sentence(thought.text)
    dialogue.unparsed |= chosen(last, question.options) is None
    return last


class DescribeDecide(Reasoning):
    """Describes and decides in one turn."""

    async def think(self, question: Question, dialogue: Dialogue) -> Thought:
        return await self._open(prompt("describe_decide"), question, "reasoning", dialogue)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        thought = await self.think(question, dialogue)
        if DISAMBIGUATOR in dialogue.helpers:
            return await self._conclude(thought, question, dialogue)
        return _decision(thought, question, dialogue)


class DescribeThen(Reasoning):
    """Describes in one turn, and decides in a second (section 3.2)."""

    analyse: bool
    """Whether the second turn reasons before it answers."""
    image: bool
    """Whether the second turn sees the image. If not, it goes to the decider."""

    async def think(self, question: Question, dialogue: Dialogue) -> Thought:
        return await self._open(prompt("describe"), question, "description", dialogue)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        description = inert((await self.think(question, dialogue)).text)
        informed = replace(question, before=f"Image description: {description}\n{question.before}")
        role = "student"
        if not self.image:
            informed = informed.without_images()
            role = DECIDER
        if not self.analyse:
            return await dialogue.text("answer", self.prompt.request(informed), role)
        thought = await self._open(prompt("analyse"), informed, "reasoning", dialogue, role)
        return _decision(thought, question, dialogue)
