"""The `preview` command."""

import logging
import sys

from evaluate.data.comments import comment_of
from evaluate.data.corrections import is_corrected, with_corrections
from evaluate.data.rows import to_row
from evaluate.files import json_lines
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
    if any(not image.digest for image in data.samples[0].images):
        log.warning("The photos are not there. Set data.images to their folder.")
    if data.system:
        log.info("All rows share one system text, which is taken as your prompt of today.")
    if unanswered := sum(sample.target is None for sample in data.samples):
        log.info("%s of %s rows have no %s.", unanswered, len(data.samples), task.target_columns[0])
    if corrected := sum(map(is_corrected, with_corrections(data.samples))):
        log.info("Users corrected %s requests. optimize makes a row of each, and learns from it.", corrected)
    if commented := sum(bool(comment_of(sample)) for sample in data.samples):
        log.info("%s rows have a comment on their reply.", commented)
    folder = None
    if settings.data.path:
        is_outside = settings.data.images or ".." in data.images.parts[len(data.file.parent.parts) :]
        folder = data.images if is_outside else data.file.parent
    sys.stdout.buffer.write(json_lines(to_row(data.as_read[s.id], folder, task) for s in data.samples).encode())
    sys.stdout.flush()


main = command("preview", preview)
if __name__ == "__main__":
    main()
