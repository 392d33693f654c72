"""The frozen artifact: load it, save it, answer with it."""

import binascii
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from PIL.Image import Image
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

from evaluate.data.images import ImageInput, Picture, bytes_of
from evaluate.data.pages import pictures_of
from evaluate.data.sample import Sample
from evaluate.errors import UserError, explained
from evaluate.files import digest, json_text, read_json, write_atomically
from evaluate.messages import Question, Turn, latest_images, read_turns
from evaluate.models import Failure, LocalModel, Model, ModelInfo
from evaluate.models.lockstep import CallFailed, gather, run
from evaluate.results import Status, Step, status_of
from evaluate.tasks import BUILTIN, builtin_task
from evaluate.tasks.protocol import Helpers, Task
from optimize.strategies.composed import Composed, lessons_in, lessons_of, part_in
from optimize.strategies.direct import Direct, Plain, StrategySolver
from optimize.strategies.formats import (
    SCHEMA,
    as_yaml,
    lessons_first,
    read_yaml,
    with_lessons,
    with_lessons_in_place,
    write_strategy,
)
from optimize.strategies.parts.few_shot import SecondModelRewriter
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.labels import Classifier
from optimize.strategies.parts.lessons import Counts, Lesson, Lessons
from optimize.strategies.protocol import DISAMBIGUATOR, SECOND_MODEL, Dialogue, Frozen, Prompt, require_abilities

Entry = Literal["selected", "framed", "incumbent", "direct"]
FILES: dict[Entry, str] = {"selected": "experience.json", "framed": "frame.json", "incumbent": "incumbent.json"}
"""In a run's folder. The user's own prompt, `direct`, is recorded inside experience.json."""
NAMES: dict[Entry, str] = {
    "selected": "the learned experience",
    "framed": "the answer frame",
    "incumbent": "the experience that the run started from",
    "direct": "your own prompt, unchanged",
}
log = logging.getLogger(__name__)
FORMAT: Final = 4
SUFFIXES = (".json", ".yaml", ".yml")
_SHIPPED = Path(__file__).parents[1] / "artifacts"

Images = ImageInput | Picture | list[Any] | tuple[Any, ...] | None
"""A Pillow image, a path or bytes, or a list of them."""
History = Sequence[Mapping[str, Any] | Turn] | None
Instruction = str | Sequence[Mapping[str, Any]]
"""A text, or the content of one of OpenAI's messages: texts and images in any order."""


def advised_entry(summary: Mapping[str, Any]) -> Entry:
    """From the summary.json of an `optimize` run. The first release has no `action`, and the second no `keeps`."""
    verdict = summary["verdict"]
    action = verdict.get("action") or ("deploy" if verdict["champion"] else "keep")
    if action in ("deploy", "deploy frame"):
        return "selected" if action == "deploy" else "framed"
    keeps: Entry = verdict.get("keeps") or ("incumbent" if "incumbent" in summary["results"] else "direct")
    return keeps


class Source(Frozen):
    run_id: str = ""
    candidate: str = ""
    data_hash: str = ""
    scores: dict[str, Any] = Field(default_factory=dict)
    """With `content_hash`, for what earned them, and `direct_prompt`, the prompt that they were measured against."""
    learned_from: tuple[str, ...] = ()
    """SHA-256 hashes of the images that learning or selection saw."""


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    """The answer, or the reply of `abstain.reply` where the status is "declined". Otherwise it is empty."""
    prediction: Any
    """As in predictions.jsonl: for segmentation, the mask."""
    picture: Image | None
    """The mask on the photo, or the generated image."""
    steps: tuple[Step, ...]
    status: Status | Literal["failed"] = "answered"
    confidence: float | None = None
    """The chance that the student's answer is right, from an experience that has learned when to decline."""
    lessons: tuple[Lesson, ...] = ()
    """Those that applied."""
    failure: Failure | None = None
    """Why a call gave no reply, where the status is "failed"."""

    def __str__(self) -> str:
        return self.text


def as_one_prompt(strategy: Plain) -> Prompt | None:
    """The prompt that sends the same requests, if there is one."""
    part = lessons_in(strategy)
    if fields := part_in(strategy, Fields):
        has_other_parts = any(one not in (part, fields) for one in getattr(strategy, "parts", ()))
        if fields.asking != "in one call" or len(fields.forms) > 1 or has_other_parts:
            return None
        return fields.one_prompt(fields.forms[0], strategy.prompt, part or Lessons())
    if part and part.way == "prompt" and getattr(strategy, "parts", ()) == (part,):
        return part.pasted(strategy.prompt)
    return strategy.prompt if type(strategy) is Direct else None


def _with_lessons(schema: dict[str, Any]) -> None:
    lesson = Lesson.model_json_schema()
    lesson["properties"]["evidence"] = lesson.pop("$defs")["Counts"]
    schema["properties"] = {"lessons": {"type": "array", "items": lesson}, **schema["properties"]}


def second_model_parts(strategy: Plain) -> list[SecondModelRewriter]:
    return strategy.parts_of(SecondModelRewriter) if isinstance(strategy, Composed) else []


class Experience(Frozen, json_schema_extra=_with_lessons):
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
        """The one that comes with the package, learned on the task's built-in set."""
        known = sorted(file.parent.name for file in _SHIPPED.glob("*/experience.json") if file.parent.name in BUILTIN)
        if task not in known:
            raise UserError(f"No experience ships for {task}, only for {', '.join(known)}. Set experience to a file.")
        return cls.load(_SHIPPED / task / "experience.json")

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> "Experience":
        """`file` is an experience.json or its YAML form, and one that was edited loses its scores.

        The folder of a run stands for what its verdict advises.
        """
        if (path := Path(file).expanduser()).is_dir():
            return cls.advised(path, str(path), str(path / FILES["selected"]))
        content = _content_of(path)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade Visual-O1.")
        try:
            experience = cls.model_validate(content)
        except ValidationError as error:
            raise UserError(f"{path} is not an experience.json as optimize writes it:\n{explained(error)}") from None
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if not experience._is_edited():
            return experience
        log.warning("%s was edited after it was scored, so its scores are dropped. evaluate scores it again.", path)
        if deleted := experience._written_lessons().keys() - {
            one.id for one in (*experience.lessons, *experience.rejected)
        }:
            message = "A deleted lesson may be learned again. To keep %s out, put it back with review: rejected."
            log.warning(message, ", ".join(sorted(deleted)))
        return experience._without_scores()

    @classmethod
    def advised(cls, folder: Path, run: str, selected: str) -> "Experience":
        """Of the run whose files are in the folder. `run` and `selected` name it and its selected candidate."""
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
        """The user's prompt that it was learned against, with its scores from that run's summary."""
        strategy = Direct(prompt=self.direct_prompt())
        test = {kind: one["score"] for kind, one in summary["results"]["direct"].items()}
        own = self.changed(strategy=strategy, needs=("images",), disambiguator=None)
        own = own.changed(source=self.source.changed(candidate="direct"))
        scores = {"metric": summary["metric"], "direct_prompt": strategy.prompt.model_dump(), "test": test}
        return own.with_scores(scores)

    def own_model(self, role: str = "student") -> LocalModel:
        """The model that it was learned with. A file alone never causes anything to be sent to an endpoint."""
        identity = getattr(self, role)
        if identity.get("kind") != "hf":
            raise UserError(
                f"This experience was learned with {identity.get('name')}, which is not a local model. Name the "
                f"{role} yourself: {role}=openai {role}.name=... {role}.base_url=..., or in Python, "
                f"{role}=HostedModel(name=..., base_url=...)."
            )
        kept = ("name", "revision", "precision", "image_splitting", "image_size", "thinking", "reasoning_tokens")
        settings = {key: identity[key] for key in kept if key in identity}
        if settings["precision"] == "int8":  # which is what auto gives, on a processor that has it
            settings |= {"precision": "auto", "device": "cpu"}
        return LocalModel(**settings)

    def check(self, info: ModelInfo, role: str = "student") -> None:
        """Refuses a student or a disambiguator that cannot run it, and warns of another than its own."""
        sees = frozenset("images" for part in second_model_parts(self.strategy) if part.with_image)
        require_abilities("The experience", self.strategy.needs if role == "student" else sees, info, role)
        ours, theirs = getattr(self, role), info.identity
        if role == "student" and part_in(self.strategy, Classifier) and not _same_weights(ours, theirs):
            raise UserError(
                f"The experience's classifier reads the inner numbers of {ours.get('name')}, and would make nonsense "
                f"of those of {info.name}. Use that student, or run optimize again with this one."
            )
        keys = dict.fromkeys([*ours, "thinking", "image_size"] if ours.get("kind") == "hf" else ours)
        changed = [key for key in keys if key not in ("device", "api_version") and ours.get(key) != theirs.get(key)]
        if changed and theirs not in self._warned:
            self._warned.append(theirs)
            shown = ["name"] if "name" in changed else changed
            differences = ", ".join(f"{key} {theirs.get(key)} instead of {ours.get(key)}" for key in shown)
            log.warning("This is not the experience's own %s (%s), so its scores may not hold.", role, differences)

    def save(self, file: str | os.PathLike[str]) -> None:
        """As JSON, or under a name that ends in .yaml, in a form for a person to edit."""
        write_atomically(Path(file).expanduser(), self.as_file(Path(file)))

    def as_file(self, file: Path) -> str:
        experience = self._without_scores() if self._is_edited() else self
        if file.suffix.lower() in (".yaml", ".yml"):
            return as_yaml(experience.with_scores(experience.source.scores).model_dump(mode="json"))
        return json_text(experience.model_dump(mode="json"))

    def with_scores(self, scores: dict[str, Any]) -> "Experience":
        """With scores that are tied to its present content."""
        hashes: dict[str, Any] = {"content_hash": self.content_hash()}
        if self.lessons:
            hashes["lesson_hashes"] = {lesson.id: lesson.content_hash for lesson in self.lessons}
        return self.changed(source=self.source.changed(scores=scores | hashes))

    def _written_lessons(self) -> dict[str, str]:
        """The hash of each lesson as a run or an export wrote it, by its id."""
        return dict(self.source.scores.get("lesson_hashes", {}))

    def _credited(self, lesson: Lesson) -> Lesson:
        """One that a person has edited is theirs, and the evidence was for another text."""
        written = self._written_lessons()
        if not written or written.get(lesson.id) == lesson.content_hash:
            return lesson
        return lesson.changed(source="user", evidence=Counts())

    def content_hash(self) -> str:
        """Of all that decides its answers. Defaults are left out, so that a field added later changes nothing."""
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
        """The user's own prompt when it was learned.

        The first release did not record it. There, a template that holds no frame of the task's is the user's.
        """
        if recorded := self.source.scores.get("direct_prompt"):
            return Prompt(**recorded)
        own, task = self.strategy.prompt, task or self._own_task()
        if any(frame in own.template for frame in task.frames) and self.source.candidate != "direct":
            return own.changed(template=task.frames[0])
        return own

    def text(self, whole: bool = False) -> str:
        """The prompts to read. Unless `whole`, a bank of examples is cut short."""
        sections = self.strategy.sections(whole).items()
        return "\n\n".join(f"[{name}]\n{text}" for name, text in sections)

    def modules(self) -> list[str]:
        """Those that define its strategy and its parts, for an export to carry."""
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
        """`student` and `disambiguator` are the experience's own local models by default. A failed call raises
        `CallFailed`.

        `history` holds the earlier turns, as OpenAI's messages.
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
        """Answers, in batches, to pairs of an image and an instruction, or to triples with a history.

        A request whose call fails has the status "failed", so that the other answers are not lost.
        """
        task = task or self._kept("task", self._own_task)
        helpers = {**self._kept(repr(task), lambda: task.helpers(None)), **self._second_model(disambiguator)}
        questions = [question_of(*request) for request in requests]
        if task.needs_image and not all(question.images for question in questions):
            raise UserError("image is missing. Give it a value.")
        samples = [Sample("", q.images, q.instruction, history=q.history, last_turns=q.last_turns) for q in questions]
        student = self._model("student", student)

        async def one(sample: Sample) -> Answer:
            dialogue = Dialogue(student, helpers)
            try:
                response = await task.respond(sample, StrategySolver(self.strategy, dialogue))
            except CallFailed as error:
                return Answer("", None, None, tuple(dialogue.steps), "failed", failure=error.failure)
            status = status_of(response.text, dialogue.steps, dialogue.decision)
            steps, confidence = tuple(dialogue.steps), dialogue.decision.confidence if dialogue.decision else None
            lessons = tuple(lesson for lesson in self.lessons if lesson.id in dialogue.lessons)
            return Answer(response.text, response.prediction, response.picture, steps, status, confidence, lessons)

        answers = run(gather(map(one, samples)))
        if len(answers) > 1 and (failures := [answer.failure for answer in answers if answer.failure]):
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
        """The instruction in clear words, for a segmenter, an agent or a generator of your own."""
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
        """Models load once, however many threads ask."""
        return self._loaded[name] if name in self._loaded else self._loaded.setdefault(name, make())


def _same_weights(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """By two models' identities. A folder of weights may have moved, and keeps its revision."""
    has_same_revision = bool(one.get("revision")) and one.get("revision") == other.get("revision")
    return has_same_revision or one.get("name") == other.get("name")


def question_of(image: Images, instruction: Instruction, history: History = ()) -> Question:
    """Without an image of its own, the question is about the latest ones in its history."""
    given = image if isinstance(image, list | tuple) else [image]
    images = tuple(page for one in given if one is not None for page in pictures_of(one))
    try:
        turns = tuple(turn.with_pages(pictures_of) for turn in read_turns(history or (), _embedded, "history"))
        if isinstance(instruction, str):
            return Question(instruction, images or latest_images(turns), history=turns)
        (last,) = read_turns([{"role": "user", "content": list(instruction), "images": list(images)}], _embedded)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not (last.words and (question := Question.at_end_of((*turns, last.with_pages(pictures_of))))):
        raise UserError("instruction has no text. Add a part with the user's words.")
    return question


def _embedded(image: Any) -> Picture:
    """It opens no file and fetches no address, since the messages may be a stranger's."""
    if not isinstance(image, str | os.PathLike | None):
        return image if isinstance(image, Picture) else Picture(bytes_of(image))
    if ";base64," not in str(image):
        raise ValueError(f"a turn names the image {image!r:.80}, which is not opened. Give it as a data: URL.")
    return Picture(binascii.a2b_base64(str(image).partition(";base64,")[2]))


def is_edited(file: Path) -> bool:
    """Whether the file is there, and is not an experience as a run or an export wrote it."""
    if not file.exists():
        return False
    try:
        return Experience.model_validate(_content_of(file))._is_edited()
    except (UserError, ValidationError):
        return True


def _content_of(file: Path) -> Any:
    return read_yaml(file) if file.suffix.lower() in (".yaml", ".yml") else read_json(file)
