"""Opens every photo of a data set once, so that all bad ones are reported together."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evaluate.data.images import Picture
from evaluate.data.records import refuse
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_THREADS = 4
_PROGRESS_SECONDS = 5

Checking = Callable[[Picture], Sequence[Picture]]
"""It returns the checked photo or a document's pages, or raises UserError."""


def with_checked_images(
    samples: list[Sample], file: Path, places: Mapping[str, str], task: Task, checking: Checking
) -> list[Sample]:
    """Refuses the file, with every photo that is missing or unreadable or does not fit its row.

    `places` says, by id, where each row stands in the file.
    """

    def place_of(sample: Sample) -> str:
        return f"{places.get(sample.id, 'data.ambiguous')} (id {sample.id})"

    first_row_with: dict[Picture, Sample] = {}
    for sample in samples:
        for image in sample.all_images:
            first_row_with.setdefault(image, sample)

    pages = {}
    problems = []
    for image, result in _check_all(list(first_row_with), checking).items():
        if isinstance(result, str):
            problems.append(f"{place_of(first_row_with[image])}: {result}")
        else:
            pages[image] = result
    refuse(file, problems)

    samples = [sample.with_pages(pages.__getitem__) for sample in samples]
    for sample in samples:
        try:
            task.check(sample)
        except ValueError as error:
            problems.append(f"{place_of(sample)}: {error}")
    refuse(file, problems)
    return samples


def _check_all(images: Sequence[Picture], checking: Checking) -> dict[Picture, Sequence[Picture] | str]:
    """Returns each image's pages, or the message that says what is wrong with it."""

    def check(image: Picture) -> Sequence[Picture] | str:
        try:
            return checking(image)
        except UserError as error:
            return str(error)

    results = {}
    last_shown = time.monotonic()
    with ThreadPoolExecutor(_THREADS) as pool:
        for number, result in enumerate(pool.map(check, images)):
            results[images[number]] = result
            if time.monotonic() - last_shown > _PROGRESS_SECONDS:
                log.info("Checked %s of %s images.", f"{number:,}", f"{len(images):,}")
                last_shown = time.monotonic()
    return results
