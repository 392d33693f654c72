"""The frozen artifact: load it, save it, answer with it."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from evaluate.errors import UserError, explained
from evaluate.files import digest, json_text, read_json, write_atomically
from evaluate.models import LocalModel, Model, ModelInfo
from evaluate.models.lockstep import CallFailed, gather, run
from evaluate.tasks import BUILTIN, builtin_task
from evaluate.tasks.protocol import Helpers, Task
from optimize.answering import Answer, History, Images, Instruction, answer_to, question_of
from optimize.identities import differences, have_same_weights, local_model
from optimize.selection.entries import FILES, NAMES, advised_entry
from optimize.strategies.composed import Composed, lessons_of, part_in
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.formats import (
    SCHEMA,
    as_yaml,
    is_yaml,
    lessons_first,
    put_lessons_in_schema,
    read_content,
    with_lessons,
    with_lessons_in_place,
    write_strategy,
)
from optimize.strategies.one_prompt import as_one_prompt
from optimize.strategies.parts.few_shot import SecondModelRewriter
from optimize.strategies.parts.labels import Classifier
from optimize.strategies.parts.lessons import Counts, Lesson
from optimize.strategies.protocol import DISAMBIGUATOR, SECOND_MODEL, Dialogue, Frozen, Prompt, require_abilities

__all__ = [
    "FILES",
    "NAMES",
    "SUFFIXES",
    "Answer",
    "Experience",
    "Source",
    "advised_entry",
    "as_one_prompt",
    "is_edited",
    "question_of",
    "second_model_parts",
]

log = logging.getLogger(__name__)
FORMAT: Final = 4
SUFFIXES = (".json", ".yaml", ".yml")
_SHIPPED = Path(__file__).parents[1] / "artifacts"


class Source(Frozen):
    run_id: str = ""
    candidate: str = ""
    data_hash: str = ""
    scores: dict[str, Any] = Field(default_factory=dict)
    """Beside the scores it holds `content_hash`, for what earned them, and `direct_prompt`, which they compare with."""
    learned_from: tuple[str, ...] = ()
    """SHA-256 hashes of the images that learning or selection saw."""


def second_model_parts(strategy: Plain) -> list[SecondModelRewriter]:
    return strategy.parts_of(SecondModelRewriter) if isinstance(strategy, Composed) else []


class Experience(Frozen, json_schema_extra=put_lessons_in_schema):
    format: Literal[1, 2, 3, 4] = FORMAT
    task: str
    task_settings: dict[str, str | int | float | bool | list[str]] = Field(default_factory=dict)
    strategy: Annotated[
        Plain,
        BeforeValidator(lambda strategy: strategy, json_schema_input_type=SCHEMA),
        PlainSerializer(write_strategy),
    ]
    needs: tuple[str, ...]
    student: dict[str, Any]
    disambiguator: dict[str, Any] | None = Field(None, exclude_if=lambda identity: identity is None)
    """The second model, where the strategy has one rewrite."""
    source: Source = Source()
    rejected: SkipJsonSchema[tuple[Lesson, ...]] = ()
    """The lessons that a person has rejected. They are never applied, and in a file they follow the others."""

    _loaded: dict[str, Any] = PrivateAttr(default_factory=dict)
    _warned: list[dict[str, Any]] = PrivateAttr(default_factory=list)

    @field_validator("format")
    @classmethod
    def _upgraded(cls, _: int) -> int:
        """Whichever format it was read from, it is written in today's."""
        return FORMAT

    @model_validator(mode="before")
    @classmethod
    def _read(cls, content: Any) -> Any:
        if not (isinstance(content, dict) and "strategy" in content):
            return content
        return with_lessons_in_place(content)

    @model_serializer(mode="wrap")
    def _written(self, write: Callable[["Experience"], dict[str, Any]]) -> dict[str, Any]:
        return lessons_first(write(self))

    @property
    def lessons(self) -> tuple[Lesson, ...]:
        return lessons_of(self.strategy)

    @classmethod
    def shipped(cls, task: str = "vqa") -> "Experience":
        """Loads the experience that comes with the package, learned on the task's built-in set."""
        known = sorted(file.parent.name for file in _SHIPPED.glob("*/experience.json") if file.parent.name in BUILTIN)
        if task not in known:
            raise UserError(f"No experience ships for {task}, only for {', '.join(known)}. Set experience to a file.")
        return cls.load(_SHIPPED / task / "experience.json")

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> "Experience":
        """Loads an experience.json or its YAML form. One that was edited loses its scores.

        The folder of a run stands for what its verdict advises.
        """
        path = Path(file).expanduser()
        if path.is_dir():
            return cls.advised(path, str(path), str(path / FILES["selected"]))
        experience = cls._from_file(path)
        if not experience._is_edited():
            return experience
        log.warning("%s was edited after it was scored, so its scores are dropped. evaluate scores it again.", path)
        present = {lesson.id for lesson in (*experience.lessons, *experience.rejected)}
        if deleted := experience._written_lessons().keys() - present:
            message = "A deleted lesson may be learned again. To keep %s out, put it back with review: rejected."
            log.warning(message, ", ".join(sorted(deleted)))
        return experience._without_scores()

    @classmethod
    def _from_file(cls, path: Path) -> "Experience":
        content = read_content(path)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade Visual-O1.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise UserError(f"{path} is not an experience.json as optimize writes it:\n{explained(error)}") from None
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    @classmethod
    def advised(cls, folder: Path, run: str, selected: str) -> "Experience":
        """Loads what the run in that folder advises. `run` and `selected` name it and its selection in messages."""
        summary = read_json(folder / "summary.json") if (folder / "summary.json").is_file() else {}
        if "selected" not in summary:
            if (folder / "run.json").exists() and (folder / FILES["selected"]).exists():
                raise UserError(f"{run} has no verdict, since it did not finish. Run the same command to resume it.")
            return cls.load(folder / FILES["selected"])
        entry = advised_entry(summary)
        if entry != "selected":
            message = "%s stands for %s, as its verdict advises. For what it selected all the same, name experience=%s."
            log.info(message, run, NAMES[entry], selected)
        if entry == "direct":
            return cls.load(folder / FILES["selected"]).own_prompt(summary)
        if not (folder / FILES[entry]).exists():
            raise UserError(f"{run} advises {NAMES[entry]}, and has no copy of it. Name that experience itself.")
        return cls.load(folder / FILES[entry])

    def own_prompt(self, summary: dict[str, Any]) -> "Experience":
        """Returns the user's prompt that it was learned against, with its scores from that run's summary."""
        strategy = Direct(prompt=self.direct_prompt())
        test = {kind: one["score"] for kind, one in summary["results"]["direct"].items()}
        source = self.source.changed(candidate="direct")
        own = self.changed(strategy=strategy, needs=("images",), disambiguator=None, source=source)
        scores = {"metric": summary["metric"], "direct_prompt": strategy.prompt.model_dump(), "test": test}
        return own.with_scores(scores)

    def own_model(self, role: str = "student") -> LocalModel:
        """Returns the model that it was learned with, which must be a local one."""
        return local_model(getattr(self, role), role)

    def check(self, info: ModelInfo, role: str = "student") -> None:
        """Refuses a student or a disambiguator that cannot run it, and warns of another than its own."""
        require_abilities("The experience", self._needs_of(role), info, role)
        ours = getattr(self, role)
        theirs = info.identity
        if role == "student" and part_in(self.strategy, Classifier) and not have_same_weights(ours, theirs):
            raise UserError(
                f"The experience's classifier reads the inner numbers of {ours.get('name')}, and would make nonsense "
                f"of those of {info.name}. Use that student, or run optimize again with this one."
            )
        changes = differences(ours, theirs)
        if changes and theirs not in self._warned:
            self._warned.append(theirs)
            log.warning("This is not the experience's own %s (%s), so its scores may not hold.", role, changes)

    def _needs_of(self, role: str) -> frozenset[str]:
        if role == "student":
            return self.strategy.needs
        is_shown_images = any(part.with_image for part in second_model_parts(self.strategy))
        return frozenset({"images"}) if is_shown_images else frozenset()

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes it as JSON, or under a name that ends in .yaml, in a form for a person to edit."""
        write_atomically(Path(file).expanduser(), self.as_file(Path(file)))

    def as_file(self, file: Path) -> str:
        experience = self._without_scores() if self._is_edited() else self
        if is_yaml(file):
            return as_yaml(experience.with_scores(experience.source.scores).model_dump(mode="json"))
        return json_text(experience.model_dump(mode="json"))

    def with_scores(self, scores: dict[str, Any]) -> "Experience":
        """Returns it with scores that are tied to its present content."""
        hashes: dict[str, Any] = {"content_hash": self.content_hash()}
        if self.lessons:
            hashes["lesson_hashes"] = {lesson.id: lesson.content_hash for lesson in self.lessons}
        return self.changed(source=self.source.changed(scores=scores | hashes))

    def _written_lessons(self) -> dict[str, str]:
        """Returns the hash of each lesson as a run or an export wrote it, by its id."""
        return dict(self.source.scores.get("lesson_hashes", {}))

    def _credited(self, lesson: Lesson) -> Lesson:
        """A lesson that a person has edited is theirs, and its evidence was for another text."""
        written = self._written_lessons()
        if not written or written.get(lesson.id) == lesson.content_hash:
            return lesson
        return lesson.changed(source="user", evidence=Counts())

    def content_hash(self) -> str:
        """Hashes all that decides its answers. Defaults are left out, so that a field added later changes nothing."""
        strategy = self.strategy.model_dump(mode="json", exclude_defaults=True)
        names = [model.get("name") for model in (self.student, self.disambiguator) if model is not None]
        return digest([self.task, self.task_settings, strategy, *names])

    def _is_edited(self) -> bool:
        return self.source.scores.get("content_hash") not in (None, self.content_hash())

    def _without_scores(self) -> "Experience":
        kept = {key: value for key, value in self.source.scores.items() if key == "direct_prompt"}
        source = self.source.changed(run_id="", candidate=f"{self.source.candidate}, edited", scores=kept)
        strategy = with_lessons(self.strategy, tuple(map(self._credited, self.lessons)))
        return self.changed(source=source, strategy=strategy, needs=tuple(sorted(self.strategy.needs)))

    def direct_prompt(self, task: Task | None = None) -> Prompt:
        """Returns the prompt that the user had when this was learned.

        The first release did not record it. There, a template that holds no frame of the task's is the user's.
        """
        if recorded := self.source.scores.get("direct_prompt"):
            return Prompt(**recorded)
        own = self.strategy.prompt
        task = task or self._own_task()
        if any(frame in own.template for frame in task.frames) and self.source.candidate != "direct":
            return own.changed(template=task.frames[0])
        return own

    def text(self, whole: bool = False) -> str:
        """Returns its prompts, for a person to read. Unless `whole`, a bank of examples is cut short."""
        sections = self.strategy.sections(whole).items()
        return "\n\n".join(f"[{name}]\n{text}" for name, text in sections)

    def modules(self) -> list[str]:
        """Returns the modules that define its strategy and its parts, for an export to carry."""
        classes = [type(one) for one in (self.strategy, *getattr(self.strategy, "parts", ()))]
        if in_script := [kind.__name__ for kind in classes if kind.__module__ == "__main__"]:
            raise UserError(f"{in_script[0]} is defined in a script or a notebook. To export it, move it to a module.")
        return sorted({kind.__module__ for kind in classes})

    def answer(
        self,
        image: Images,
        instruction: Instruction,
        student: Model | None = None,
        task: Task | None = None,
        history: History = (),
        disambiguator: Model | None = None,
    ) -> Answer:
        """Answers one request. A failed call raises `CallFailed`.

        `student` and `disambiguator` are the experience's own local models by default. `history` holds the earlier
        turns, as OpenAI's messages.
        """
        (answer,) = self.answer_all([(image, instruction, history)], student, task, disambiguator)
        if answer.failure:
            raise CallFailed(answer.failure)
        return answer

    def answer_all(
        self,
        requests: Iterable[Sequence[Any]],
        student: Model | None = None,
        task: Task | None = None,
        disambiguator: Model | None = None,
    ) -> list[Answer]:
        """Answers many requests in batches. Each is an image and an instruction, and may have a history too.

        A request whose call fails has the status "failed", so that the other answers are not lost.
        """
        task = task or self._kept("task", self._own_task)
        helpers = {**self._kept(repr(task), lambda: task.helpers(None)), **self._second_model(disambiguator)}
        questions = [question_of(*request) for request in requests]
        if task.needs_image and not all(question.images for question in questions):
            raise UserError("image is missing. Give it a value.")
        student = self._model("student", student)
        answers = run(gather(answer_to(one, self.strategy, task, Dialogue(student, helpers)) for one in questions))
        failures = [answer.failure for answer in answers if answer.failure]
        if failures and len(answers) > 1:
            log.warning("%d of %d requests failed, first with: %s", len(failures), len(answers), failures[0].message)
        return answers

    def clarify(
        self,
        image: Images,
        instruction: Instruction,
        student: Model | None = None,
        history: History = (),
        disambiguator: Model | None = None,
    ) -> str:
        """Returns the instruction in clear words, for a segmenter, an agent or a generator of your own."""
        dialogue = Dialogue(self._model("student", student), self._second_model(disambiguator))
        return run(self.strategy.clarify(question_of(image, instruction, history), dialogue))

    def _own_task(self) -> Task:
        if self.task not in BUILTIN:
            raise UserError(f"This experience is for the task {self.task}, which is not built in. Pass it as task=.")
        return builtin_task(self.task)(**self.task_settings)

    def _model(self, role: str, given: Model | None) -> Model:
        model: Model = given or self._kept(role, lambda: self.own_model(role))
        self.check(model.info(), role)
        return model

    def _second_model(self, given: Model | None) -> Helpers:
        return {} if self.disambiguator is None else {SECOND_MODEL: self._model(DISAMBIGUATOR, given)}

    def _kept(self, name: str, make: Callable[[], Any]) -> Any:
        """Makes a model or a task once. Where several threads make it at the same time, all get the first one."""
        if name not in self._loaded:
            self._loaded.setdefault(name, make())
        return self._loaded[name]


def is_edited(file: Path) -> bool:
    """Whether the file is there, and is not an experience as a run or an export wrote it."""
    if not file.exists():
        return False
    try:
        return Experience.model_validate(read_content(file))._is_edited()
    except (UserError, ValidationError):
        return True
