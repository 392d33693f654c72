"""A frozen Visual-O1 experience, for any OpenAI-compatible chat endpoint.

    python THIS_FILE photo.jpg "the far one, what shade" --model NAME --base-url http://localhost:8000/v1

    from THIS_MODULE import Experience
    Experience(model="NAME", base_url="http://localhost:8000/v1").answer("photo.jpg", "the far one, what shade")

It needs only the `openai` package. Pillow is used, if it is there, to scale down or turn the photos that need it.
`answer` is for visual question answering. For the other tasks, give what `clarify` returns to your own model.
`Experience` is at the end of this file, after the modules of Visual-O1 that it runs on.
"""

import argparse
import json
import warnings
from typing import Any

from evaluate.errors import UserError
from evaluate.models.hosted import HostedModel
from evaluate.models.lockstep import CallFailed, run
from optimize.questions import History, question_of
from optimize.strategies.formats import strategy_of
from optimize.strategies.protocol import SECOND_MODEL, Dialogue

EXPERIENCE: dict[str, Any] = {}


class Experience:
    def __init__(
        self,
        model: str | None = None,
        base_url: str | None = None,
        api_key_env: str | None = None,
        client: Any = None,
        reasoning_tokens: int | None = None,
        disambiguator: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """By default, the student that it was learned with. OPENAI_API_KEY is read unasked for OpenAI alone.

        `settings` are the other keys of a hosted model, such as `api_version`, `reasoning_effort` or `extra_body`.
        `disambiguator` holds such keys for the experience's second model, if it has one.
        """
        learned_with = EXPERIENCE["student"]
        if not (client or base_url or learned_with.get("base_url")):
            raise ValueError(f"Give base_url: the address of a server for {model or learned_with['name']}.")
        if model not in (None, learned_with["name"]):
            warnings.warn(f"This was learned with {learned_with['name']}, so its scores may not hold.", stacklevel=2)
        given = {"name": model, "base_url": base_url, "api_key_env": api_key_env, "reasoning_tokens": reasoning_tokens}
        given = {key: value for key, value in (given | settings).items() if value is not None}
        self._student = HostedModel.from_identity(learned_with, **given)
        if client:
            self._student.use_client(client)
        self._helpers = {}
        if second := EXPERIENCE.get("disambiguator"):
            if not (second | (disambiguator or {})).get("base_url"):
                raise ValueError(f"Give the disambiguator a base_url: the address of a server for {second['name']}.")
            self._helpers[SECOND_MODEL] = HostedModel.from_identity(second, **disambiguator or {})
        self._strategy = strategy_of(EXPERIENCE)

    def answer(self, image: Any, instruction: str, history: History = ()) -> str:
        """`image` is a path, bytes or a Pillow image, or a list of them. The answer is "" if it was cut off.

        `history` holds the earlier turns, as OpenAI's messages. A call that fails raises `RuntimeError`.
        """
        return self._run(self._strategy.answer, image, instruction, history)

    def clarify(self, image: Any, instruction: str, history: History = ()) -> str:
        """The instruction in clear words. `image` may be None."""
        return self._run(self._strategy.clarify, image, instruction, history)

    def _run(self, step: Any, *request: Any) -> str:
        try:
            return str(run(step(question_of(*request), Dialogue(self._student, self._helpers))))
        except (CallFailed, UserError) as error:
            raise RuntimeError(str(error)) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="*")
    parser.add_argument("instruction")
    for option in ("--model", "--base-url", "--api-key-env", "--api-version"):
        parser.add_argument(option)
    parser.add_argument("--disambiguator", type=json.loads, help="the second model's keys, as JSON")
    given = parser.parse_args()
    more = {"api_version": given.api_version, "disambiguator": given.disambiguator}
    try:
        experience = Experience(given.model, given.base_url, given.api_key_env, **more)
        step = experience.answer if EXPERIENCE["task"] == "vqa" else experience.clarify
        print(step(given.image, given.instruction))
    except (RuntimeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
