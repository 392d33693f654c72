"""Checks the rows' photos, and keeps a private one private in every row."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from evaluate.data.images import Picture
from evaluate.data.records import refuse
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5


def with_privacy(samples: list[Sample], private: set[Picture]) -> list[Sample]:
    """A photo that is private in one row is private in all: in any turn, under any name, and saved anew.

    A Pillow image is saved anew on its way in, so pixels are compared among the photos of a private one's size.
    """
    hidden = {image.name for image in private}
    checked = {image.name: image for sample in samples for image in sample.all_images if image.digest}
    if checked and private:  # a private row may lie past data.limit, so that its photo is not checked yet
        originals = [checked.get(one.name) or one.checked() for one in private if os.path.isfile(one.name)]
        hidden |= {image.digest for image in originals}
        sizes = {tuple(sorted(image.size)) for image in originals}
        others = [one for one in checked.values() if one.digest not in hidden and tuple(sorted(one.size)) in sizes]
        with ThreadPoolExecutor(4) as pool:
            pixels = set(pool.map(_pixels, originals if others else ()))
            hidden |= {one.digest for one, own in zip(others, pool.map(_pixels, others), strict=True) if own in pixels}

    def shows_one(sample: Sample) -> bool:
        return any(image.name in hidden or image.digest in hidden for image in sample.all_images)

    return [replace(sample, private=True) if hidden and shows_one(sample) else sample for sample in samples]


def _pixels(picture: Picture) -> str:
    return digest(picture.open().tobytes())


def with_checked_images(
    samples: list[Sample], file: Path, places: Mapping[str, str], task: Task, checking: Callable[[Picture], Picture]
) -> list[Sample]:
    """Refuses the file, with every photo that is missing or unreadable or does not fit its row."""

    def check(picture: Picture) -> Picture | str:
        try:
            return checking(picture)
        except UserError as error:
            return str(error)

    def place(name: str) -> str:
        return f"{places.get(name, 'data.ambiguous')} (id {name})"

    users: dict[Picture, str] = {}
    for sample in samples:
        for image in sample.all_images:
            users.setdefault(image, sample.id)
    checked, problems, shown = {}, [], time.monotonic()
    pool = ThreadPoolExecutor(4)
    try:
        for number, (image, result) in enumerate(zip(users, pool.map(check, users), strict=True)):
            if isinstance(result, str):
                problems.append(f"{place(users[image])}: {result}")
            else:
                checked[image] = result
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                log.info("Checked %s of %s images.", f"{number:,}", f"{len(users):,}")
                shown = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
    refuse(file, problems)
    samples = [sample.with_images(checked.__getitem__) for sample in samples]
    for sample in samples:
        try:
            task.check(sample)
        except ValueError as error:
            problems.append(f"{place(sample.id)}: {error}")
    refuse(file, problems)
    return samples
