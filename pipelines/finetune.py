"""The `finetune` command."""

import logging
import math
import os
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import Field

from evaluate.data.chats import conversation_columns
from evaluate.data.dataset import fingerprint, scorable
from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import digest, json_lines, write_atomically
from evaluate.models import LocalModel
from evaluate.models.meter import Tally
from evaluate.models.protocol import Request
from evaluate.tasks.protocol import Task
from optimize.baselines import augment
from optimize.baselines.augment import Augmentation
from optimize.baselines.lora import CARD, AdapterCard, Lora, TrainingState, load_checkpoint, save_checkpoint
from optimize.strategies.direct import Prompt
from pipelines.cluster.placement import place
from pipelines.cluster.session import cost, evaluator_of, serving
from pipelines.cluster.start import cluster
from pipelines.config.command import command
from pipelines.config.compose import Config
from pipelines.config.rows import load_rows
from pipelines.config.settings import AnsweringSettings, make_model
from pipelines.report.plan import Load, show_plan
from pipelines.report.terminal import Count, show_facts, showing_progress
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.tracker import Tracker

log = logging.getLogger("pipelines")
_Pair = tuple[Request, str]
"""A request, and the reply that it is trained to get."""


class FinetuneSettings(AnsweringSettings):
    augmentation: Augmentation
    samples: int = Field(ge=1)
    steps: int | None = Field(ge=1)
    lora: Lora


@dataclass(frozen=True, slots=True)
class _Job:
    """What is to be trained, on what, and for how long."""

    settings: FinetuneSettings
    task: Task
    student: LocalModel
    prompt: Prompt
    rows: list[Sample]
    samples: int
    """How many samples are made from the rows."""
    steps: int
    hashes: dict[str, str]

    @property
    def student_calls(self) -> int:
        """The student is called only to make samples."""
        return self.samples * augment.CALLS[self.settings.augmentation]


@dataclass(frozen=True, slots=True)
class _Samples:
    rows: list[Sample]
    tallies: dict[str, Tally]
    """The calls that it took to make them, by role."""


def finetune(config: Config) -> None:
    """Train a LoRA adapter for the student on the training split, as a baseline for an experience.

    visual-o1 finetune data.path=rows.csv output_dir=lora
    visual-o1 finetune data.path=rows.csv augmentation=ambiguous samples=10000 student=hf student.name=NAME
    """
    began = time.monotonic()
    settings = config.checked(FinetuneSettings)
    job = _read_job(settings)
    folder = RunFolder(config, settings.output_dir, job.hashes)
    facts = {
        "train": f"{len(job.rows)} rows",
        "steps": f"{job.steps:,}, on {job.samples:,} samples",
        "output": str(folder.path),
    }
    show_plan(settings, job.task, facts, {"student": job.student}, {"student": Load(job.student_calls, job.rows)})
    if settings.dry_run:
        return

    with Tracker(settings.mlflow, folder, job.task.name, config.described()) as tracker:
        with cluster(settings.ray.address):
            run_id = tracker.run.id  # so a bad store is found before any work is done
            samples = _make_samples(job)
            write_atomically(folder.path / "samples.jsonl", json_lines(map(_as_row, samples.rows)))
            trained = _train(job, samples.rows, tracker)
        _save_adapter(job, trained, run_id, folder.path / "adapter")
        figures = {"train_seconds": round(trained.seconds, 1), "peak_memory_mb": _peak_megabytes(trained)}
        summary = {
            "task": job.task.name,
            "augmentation": settings.augmentation,
            "samples": len(samples.rows),
            "steps": job.steps,
            "losses": trained.losses,
            **figures,
            "cost": cost(samples.tallies, began),
            "run_id": run_id,
        }
        folder.write_summary(summary)
        tracker.log_results(summary, (), **figures)
    _show_ending(trained, job.steps, folder.path / "adapter")


def _read_job(settings: FinetuneSettings) -> _Job:
    """Reads and checks all that the user gave. No model is loaded."""
    task = settings.make_task()
    student = make_model("student", settings.student, settings.cache_dir)
    if not isinstance(student, LocalModel):
        raise UserError("finetune needs the student's weights. Choose a local one, such as student=hf.")
    if not task.answers_in_text:
        raise UserError(f"finetune trains on written answers, which task={task.name} does not have. Use task=vqa.")
    given_prompt = settings.prompt.read(task)
    data = load_rows(settings, task)
    task = task.fitted(data.samples)
    labelled = [row for row in scorable(data, task) if row.target is not None]
    prompt = settings.prompt.of_today(task, labelled, data.system, None)
    rows = [row for row in labelled if row.split == "train" and not row.private]
    if not rows:
        raise UserError("The train split has no rows that are not private. Add rows, or use data.split=all.")
    wanted_samples = len(rows) if settings.augmentation == "none" else settings.samples
    steps = settings.steps or math.ceil(wanted_samples / settings.lora.per_step)
    samples = min(wanted_samples, steps * settings.lora.per_step)
    hashes = {"data_hash": fingerprint(rows, task), "prompt_hash": digest(given_prompt.model_dump())}
    return _Job(settings, task, student, prompt, rows, samples, steps, hashes)


def _make_samples(job: _Job) -> _Samples:
    settings = job.settings
    if settings.augmentation == "none":
        drawn = augment.drawn(job.rows, job.samples, settings.seed)
        return _Samples([augment.as_it_is(job.task, row) for row in drawn], tallies={})
    if settings.augmentation == "noised":
        drawn = augment.drawn(job.rows, job.samples, settings.seed)
        return _Samples(augment.noised(job.task, drawn, settings.seed), tallies={})
    clear_rows = [row for row in job.rows if not row.ambiguous]
    drawn = augment.drawn(clear_rows or job.rows, job.samples, settings.seed)
    with serving(settings, {"student": job.student}, job.student_calls) as pool:
        evaluator = evaluator_of(settings, job.task, pool)
        rows = augment.by_the_student(evaluator, job.prompt, drawn, settings.seed, settings.augmentation == "extra")
        return _Samples(rows, pool.gateway.tallies())


def _as_row(sample: Sample) -> dict[str, Any]:
    row = {"image": [one.name for one in sample.images], "instruction": sample.instruction, "answers": [sample.target]}
    return row | conversation_columns(sample.question, lambda image: image.name)


def _train(job: _Job, samples: list[Sample], tracker: Tracker) -> TrainingState:
    """Each stretch of steps is a Ray task, and the driver saves what it returns."""
    from pipelines.cluster.remote import call, fetch, most_gpus, nodes, on_node, worker_variables

    lora = job.settings.lora
    pairs = [(job.prompt.request(sample.question), sample.target) for sample in samples]
    student = job.student.model_copy(update={"replicas": 1, "cache_dir": None})
    (where,) = place({"student": student}, nodes(), most_gpus())["student"]
    if job.settings.ray.address and not where.on_gpu:
        log.warning("Training runs on the CPU: the cluster has no GPU.")
    scheduling = on_node(where.node) if where.node else "DEFAULT"
    ray_task = call.options(num_gpus=where.gpus, scheduling_strategy=scheduling)
    variables = {"OMP_NUM_THREADS": str(where.threads)} | worker_variables(True)
    train = partial(_in_worker, variables, student, lora, job.settings.seed, job.steps)

    checkpoint = tracker.folder.path / "checkpoint.zip"
    state = load_checkpoint(checkpoint)
    with showing_progress(lambda: Count(len(state.losses)), job.steps, "steps", "Training"):
        tracker.store.write_curve(tracker.run.id, "loss", state.losses)
        while len(state.losses) < job.steps:
            first = len(state.losses)
            stretch = range(first, min(job.steps, first + lora.save_every))
            state = fetch(ray_task.remote(partial(train, state, _batches(pairs, stretch, lora.per_step))))
            save_checkpoint(state, checkpoint)
            tracker.store.write_curve(tracker.run.id, "loss", state.losses)
    return state


def _batches(pairs: list[_Pair], steps: range, per_step: int) -> list[list[_Pair]]:
    """The pairs are taken round and round. Their images go as bytes, since the worker's node may lack the files."""
    embedded = cache(Picture.embedded)  # so that each image is sent once
    batches = []
    for step in steps:
        batch = [pairs[at % len(pairs)] for at in range(step * per_step, (step + 1) * per_step)]
        batches.append([(request.with_images(embedded), answer) for request, answer in batch])
    return batches


def _in_worker(variables: dict[str, str], *arguments: Any) -> TrainingState:
    """Ray gives a task one thread, so the count is set again here, around the import of torch."""
    os.environ.update(variables)
    from optimize.baselines import training

    training.torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    return training.train(*arguments)


def _save_adapter(job: _Job, trained: TrainingState, run_id: str, folder: Path) -> None:
    card = AdapterCard(
        student=job.student.model_dump(include={"name", "revision", "image_splitting", "image_size"}),
        prompt=job.prompt,
        augmentation=job.settings.augmentation,
        run_id=run_id,
        learned_from=tuple(sorted({image.digest for row in job.rows for image in row.all_images})),
    )
    files = {CARD: card.model_dump_json(indent=1).encode(), **trained.files}
    for name, content in files.items():
        write_atomically(folder / name, content)


def _peak_megabytes(trained: TrainingState) -> int:
    return round(trained.peak_bytes / 2**20)


def _show_ending(trained: TrainingState, steps: int, adapter: Path) -> None:
    tenth = math.ceil(steps / 10)
    first_loss = sum(trained.losses[:tenth]) / tenth
    last_loss = sum(trained.losses[-tenth:]) / tenth
    facts = {
        "loss": f"{first_loss:.3f} in the first tenth of the steps, {last_loss:.3f} in the last",
        "cost": f"{trained.seconds:.0f} s of training, {_peak_megabytes(trained):,} MB at the peak",
        "score it": f"visual-o1 evaluate strategies=[direct] adapter={adapter} data.path=...",
    }
    show_facts("Done", facts)


main = command("finetune", finetune)
if __name__ == "__main__":
    main()
