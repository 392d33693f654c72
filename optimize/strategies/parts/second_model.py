"""Has another model than the student write the clear wording."""

from evaluate.errors import UserError
from optimize.strategies.parts.few_shot import FewShotRewriter
from optimize.strategies.parts.protocol import Attempt
from optimize.strategies.prompt import Prompt
from optimize.strategies.protocol import SECOND_MODEL


class SecondModelRewriter(FewShotRewriter):
    """The experience names that model as its `disambiguator`. The student never stands in for it."""

    with_image: bool = False

    async def rewrite(self, attempt: Attempt) -> str:
        if SECOND_MODEL not in attempt.dialogue.helpers:
            raise UserError("The experience has a second model rewrite. Name that model, as disambiguator.")
        question = attempt.question if self.with_image else attempt.question.without_images()
        return await attempt.dialogue.text("rewrite", self.request(question, attempt.prompt), SECOND_MODEL)

    def describe(self, prompt: Prompt, whole: bool) -> str:
        shown = "with" if self.with_image else "without"
        return f"By the disambiguator, {shown} the image:\n{super().describe(prompt, whole)}"
