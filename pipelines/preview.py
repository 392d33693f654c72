"""The `preview` command."""

import logging
import sys
from pathlib import Path

from evaluate.data.comments import comment_of
from evaluate.data.corrections import is_corrected, with_corrections
from evaluate.data.dataset import Dataset, DataSpec
from evaluate.data.rows import to_row
from evaluate.files import json_lines
from evaluate.tasks.protocol import Task
from pipelines.config.command import command
from pipelines.config.compose import Config
from pipelines.config.rows import load_rows
from pipelines.config.settings import DataSettings

log = logging.getLogger("pipelines")


def preview(config: Config) -> None:
    """Print the rows as they were read, as JSON Lines in our layout. Loads no model.

    visual-o1 preview data.path=rows.csv data.limit=5
    visual-o1 preview data.path=vizwiz/val.json data.split=test
    """
    settings = config.checked(DataSettings)
    task = settings.make_task()
    data = load_rows(settings, task, photos="if there")
    task = task.fitted(data.samples)
    _log_remarks(data, task)
    folder = _base_of_image_paths(settings.data, data)
    rows = (to_row(data.as_read[sample.id], folder, task) for sample in data.samples)
    sys.stdout.buffer.write(json_lines(rows).encode())
    sys.stdout.flush()


def _log_remarks(data: Dataset, task: Task) -> None:
    if any(not image.digest for image in data.samples[0].images):
        log.warning("The photos are not there. Set data.images to their folder.")
    if data.system:
        log.info("All rows share one system text, which is taken as your current prompt.")
    if unanswered := sum(sample.target is None for sample in data.samples):
        log.info("%s of %s rows have no %s.", unanswered, len(data.samples), task.target_columns[0])
    if corrected := sum(map(is_corrected, with_corrections(data.samples))):
        log.info("Users corrected %s requests. optimize makes a row of each, and learns from it.", corrected)
    if commented := sum(bool(comment_of(sample)) for sample in data.samples):
        log.info("%s rows have a comment on their reply.", commented)


def _base_of_image_paths(spec: DataSpec, data: Dataset) -> Path | None:
    """The printed paths start from the rows' file, unless the photos have a folder of their own elsewhere."""
    if not spec.path:
        return None
    below_the_file = data.images.parts[len(data.file.parent.parts) :]
    if spec.images or ".." in below_the_file:
        return data.images
    return data.file.parent


main = command("preview", preview)
if __name__ == "__main__":
    main()
