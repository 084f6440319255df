"""Pictures to calibrate, search and evaluate on: the user's with crops of them, or generated ones."""

import io
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from registry.errors import InputError
from registry.tasks.images import Geometry, open_image, to_pixels
from registry.tasks.pictures import generated_picture
from registry.tensors import Array

ROWS = (64, 96, 128)  # to calibrate, to search and to evaluate
_GENERATED_ROWS = 24
_CROPS = 24  # the most of one photograph


def split_photographs(paths: Sequence[Path], geometry: Geometry) -> tuple[list[list[Array]], int]:
    """The three sets' pixels, and how many photographs they show. No photograph is in two sets."""
    whole: dict[bytes, Path] = {}
    for path in random.Random(0).sample(list(paths), len(paths)):
        whole.setdefault(to_pixels(open_image(path, "The image"), geometry).tobytes(), path)
        if len(whole) == 3 * max(ROWS):
            break
    if len(whole) < 3:
        raise InputError(f"The calibration folder has {len(whole)} distinct pictures. Give at least 3, better 300.")
    sets, count = [], 0
    for index, rows in enumerate(ROWS):
        share = list(whole.items())[index::3][:rows]
        count += len(share)
        pixels = [np.frombuffer(data, np.uint8).reshape(*geometry.size, 3) for data, _ in share]
        crops_each = min(math.ceil(rows / len(share)) - 1, _CROPS)
        crops = []
        for _, path in share if crops_each else ():
            crops.append([to_pixels(view, geometry) for view in views_of(open_image(path, "The image"), crops_each)])
        for one_of_each in zip(*crops, strict=True):
            pixels += one_of_each
        sets.append(pixels[:rows])
    return sets, count


def views_of(image: Any, count: int) -> Iterator[Any]:
    """Crops of a half to all of each side, every second one mirrored."""
    chance = random.Random(0)
    for index in range(count):
        share = chance.uniform(0.5, 1)
        width, height = (max(round(side * share), 1) for side in image.size)
        left, top = chance.randint(0, image.width - width), chance.randint(0, image.height - height)
        view = image.crop((left, top, left + width, top + height))
        yield view if index % 2 else view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def generated_sets(geometry: Geometry) -> list[list[Array]]:
    seeds = np.arange(3 * _GENERATED_ROWS).reshape(3, -1)
    return [[to_pixels(generated_picture(int(seed)), geometry) for seed in row] for row in seeds]


def awkward_files() -> list[bytes]:
    """Small files of the kinds that readers disagree on: with alpha, turned by EXIF, grey, CMYK and with a palette."""
    picture = generated_picture(1000, (61, 43))
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    with_alpha = picture.copy()
    with_alpha.putalpha(picture.convert("L"))
    return [
        _saved(with_alpha, "PNG"),
        _saved(picture, "JPEG", exif=turned, subsampling=0),
        _saved(generated_picture(1001, (500, 333)).convert("L"), "PNG"),
        _saved(picture.convert("CMYK"), "JPEG"),
        _saved(picture.convert("P"), "GIF"),
    ]


def _saved(image: Any, kind: str, **options: Any) -> bytes:
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()
