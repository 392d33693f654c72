"""The `finetune` command."""

import logging
import math
import os
import time
from functools import cache, partial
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


class FinetuneSettings(AnsweringSettings):
    augmentation: Augmentation
    samples: int = Field(ge=1)
    steps: int | None = Field(ge=1)
    lora: Lora


def finetune(config: Config) -> None:
    """Train a LoRA adapter for the student on the training split, as a baseline for an experience.

    visual-o1 finetune data.path=rows.csv output_dir=lora
    visual-o1 finetune data.path=rows.csv augmentation=ambiguous samples=10000 student=hf student.name=NAME
    """
    began = time.monotonic()
    settings = config.checked(FinetuneSettings)
    task, student = settings.make_task(), make_model("student", settings.student, settings.cache_dir)
    if not isinstance(student, LocalModel):
        raise UserError("finetune needs the student's weights. Choose a local one, such as student=hf.")
    if not task.answers_in_text:
        raise UserError(f"finetune trains on written answers, which task={task.name} does not have. Use task=vqa.")
    given_prompt = settings.prompt.read(task)
    data = load_rows(settings, task)
    task = task.fitted(data.samples)
    labelled = [row for row in scorable(data, task) if row.target is not None]
    prompt = settings.prompt.of_today(task, labelled, data.system, None)
    if not (rows := [row for row in labelled if row.split == "train" and not row.private]):
        raise UserError("The train split has no rows that are not private. Add rows, or use data.split=all.")
    count = len(rows) if settings.augmentation == "none" else settings.samples
    steps = settings.steps or math.ceil(count / settings.lora.per_step)
    count = min(count, steps * settings.lora.per_step)
    contents = {"data_hash": fingerprint(rows, task), "prompt_hash": digest(given_prompt.model_dump())}
    folder = RunFolder(config, settings.output_dir, contents)
    facts = {"train": f"{len(rows)} rows", "steps": f"{steps:,}, on {count:,} samples", "output": str(folder.path)}
    calls = count * augment.CALLS[settings.augmentation]
    show_plan(settings, task, facts, {"student": student}, {"student": Load(calls, rows)})
    if settings.dry_run:
        return

    with Tracker(settings.mlflow, folder, task.name, config.described()) as tracker:
        with cluster(settings.ray.address):
            run_id = tracker.run.id  # so a bad store is found before any work is done
            samples, tallies = _samples(settings, task, student, prompt, rows, count)
            write_atomically(folder.path / "samples.jsonl", json_lines(map(_as_row, samples)))
            pairs = [(prompt.request(sample.question), sample.target) for sample in samples]
            done = _train(settings, student, pairs, steps, tracker)
        card = AdapterCard(
            student=student.model_dump(include={"name", "revision", "image_splitting", "image_size"}),
            prompt=prompt,
            augmentation=settings.augmentation,
            run_id=run_id,
            learned_from=tuple(sorted({image.digest for row in rows for image in row.all_images})),
        )
        for name, content in {CARD: card.model_dump_json(indent=1).encode(), **done.files}.items():
            write_atomically(folder.path / "adapter" / name, content)
        figures = {"train_seconds": round(done.seconds, 1), "peak_memory_mb": round(done.peak_bytes / 2**20)}
        summary = {"task": task.name, "augmentation": settings.augmentation, "samples": len(samples), "steps": steps}
        summary |= {"losses": done.losses, **figures, "cost": cost(tallies, began), "run_id": run_id}
        folder.write_summary(summary)
        tracker.log_results(summary, (), **figures)
    tenth = math.ceil(steps / 10)
    first, last = (sum(part) / tenth for part in (done.losses[:tenth], done.losses[-tenth:]))
    facts = {
        "loss": f"{first:.3f} in the first tenth of the steps, {last:.3f} in the last",
        "cost": f"{done.seconds:.0f} s of training, {figures['peak_memory_mb']:,} MB at the peak",
        "score it": f"visual-o1 evaluate strategies=[direct] adapter={folder.path / 'adapter'} data.path=...",
    }
    show_facts("Done", facts)


def _samples(
    settings: FinetuneSettings, task: Task, student: LocalModel, prompt: Prompt, rows: list[Sample], count: int
) -> tuple[list[Sample], dict[str, Tally]]:
    if settings.augmentation == "none":
        return [augment.as_it_is(task, row) for row in augment.drawn(rows, count, settings.seed)], {}
    if settings.augmentation == "noised":
        return augment.noised(task, augment.drawn(rows, count, settings.seed), settings.seed), {}
    clear = augment.drawn([row for row in rows if not row.ambiguous] or rows, count, settings.seed)
    with serving(settings, {"student": student}, count * augment.CALLS[settings.augmentation]) as pool:
        evaluator, extra = evaluator_of(settings, task, pool), settings.augmentation == "extra"
        return augment.by_the_student(evaluator, prompt, clear, settings.seed, extra), pool.gateway.tallies()


def _as_row(sample: Sample) -> dict[str, Any]:
    row = {"image": [one.name for one in sample.images], "instruction": sample.instruction, "answers": [sample.target]}
    return row | conversation_columns(sample.question, lambda image: image.name)


def _train(
    settings: FinetuneSettings, student: LocalModel, pairs: list[Any], steps: int, tracker: Tracker
) -> TrainingState:
    """Each stretch of steps is a Ray task, and the driver saves what it returns."""
    from pipelines.cluster.remote import call, fetch, most_gpus, nodes, on_node, worker_variables

    lora, file = settings.lora, tracker.folder.path / "checkpoint.zip"
    spec = student.model_copy(update={"replicas": 1, "cache_dir": None})
    (where,) = place({"student": spec}, nodes(), most_gpus())["student"]
    if settings.ray.address and not where.on_gpu:
        logging.getLogger("pipelines").warning("Training runs on the CPU: the cluster has no GPU.")
    task = call.options(num_gpus=where.gpus, scheduling_strategy=on_node(where.node) if where.node else "DEFAULT")
    variables, done = {"OMP_NUM_THREADS": str(where.threads)} | worker_variables(True), load_checkpoint(file)
    with showing_progress(lambda: Count(len(done.losses)), steps, "steps", "Training"):
        tracker.store.write_curve(tracker.run.id, "loss", done.losses)
        while (first := len(done.losses)) < steps:
            embedded, batches = cache(Picture.embedded), []
            for step in range(first, min(steps, first + lora.save_every)):
                batch = (pairs[at % len(pairs)] for at in range(step * lora.per_step, (step + 1) * lora.per_step))
                batches.append([(request.with_images(embedded), answer) for request, answer in batch])
            done = fetch(task.remote(partial(_in_worker, variables, spec, lora, settings.seed, steps, done, batches)))
            save_checkpoint(done, file)
            tracker.store.write_curve(tracker.run.id, "loss", done.losses)
    return done


def _in_worker(variables: dict[str, str], *arguments: Any) -> TrainingState:
    """Ray gives a task one thread."""
    os.environ.update(variables)
    from optimize.baselines import training

    training.torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    return training.train(*arguments)


main = command("finetune", finetune)
if __name__ == "__main__":
    main()
