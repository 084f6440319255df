"""What the tasks that take pictures share: reading a caller's pictures, and running them in batches.

Their `task_options` hold `geometry`. The graph takes uint8 pixels and normalizes them itself.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from registry.bundle.manifest import Manifest
from registry.errors import BundleError
from registry.tasks.batching import Indices, in_order, run_batches, token_budget
from registry.tasks.http import as_list
from registry.tasks.images import IMAGE_TOKENS, Geometry, from_base64, pillow, read_pixels
from registry.tasks.preprocessing import ITEMS_FILE
from registry.tasks.runner import Runner
from registry.tasks.task import Preprocessing, Workload
from registry.tensors import Array, Feeds

Numbered = tuple[int, Any]  # an image, after its place among the caller's, by which an error names it

_DECODERS_DIFFER_BY = 3  # levels of 255, between builds of the JPEG library


def is_one_image(given: Any) -> bool:
    bare_kinds = str | os.PathLike | bytes | bytearray | memoryview | pillow().Image.Image
    return isinstance(given, bare_kinds) or (isinstance(given, np.ndarray) and given.ndim in (2, 3))


def outputs_of(runner: Runner, images: Sequence[Numbered]) -> Array:
    """One row for each image. A batch's images are decoded as it runs, so memory does not grow with their number."""
    if not images:
        return np.empty((0, int(runner.signature.outputs[0].shape[-1])), np.float32)

    def feeds_of(batch: Indices) -> Feeds:
        return _feeds(runner, [images[index] for index in batch])

    return in_order(run_batches(runner, [IMAGE_TOKENS] * len(images), feeds_of))


def read_request(runner: Runner, inputs: Any) -> list[Numbered]:
    """As bytes, a file cannot be taken for a path."""
    return [(index, from_base64(text, index)) for index, text in enumerate(as_list(inputs))]


def cost(runner: Runner, image: Numbered) -> float:
    return IMAGE_TOKENS / token_budget(runner)


def workload(manifests: Sequence[Manifest], count: int = 4) -> Workload:
    """Two versions share pictures, and not pixels, whose size may differ."""
    return Workload(f"{count} generated pictures", [(seed, generated_picture(seed)) for seed in range(count)])


def generated_picture(seed: int, size: tuple[int, int] = (320, 256)) -> Any:
    """Overlapping shapes of every size. This "dead leaves" model has the edges and contrasts of a photograph."""
    pillow()  # names the extra, if that is missing
    from PIL import Image, ImageDraw, ImageFilter

    chance = np.random.default_rng(seed)
    palette = chance.integers(0, 256, (6, 1)) + chance.normal(0, 45, (6, 3))
    image = Image.new("RGB", size, tuple(palette[0].clip(0, 255).astype(int)))
    canvas = ImageDraw.Draw(image)
    for radius in sorted(2 / chance.uniform(0.01, 1, 400), reverse=True):
        centre, half = chance.uniform(0, size), radius * chance.uniform(0.3, 1.5, 2)
        colour = (chance.choice(palette) + chance.normal(0, 20)).clip(0, 255).astype(int)
        draw = canvas.ellipse if chance.random() < 0.7 else canvas.rectangle
        draw([*(centre - half), *(centre + half)], tuple(colour))
    return image.filter(ImageFilter.GaussianBlur(chance.uniform(0, 1.2)))


def input_schema() -> Any:
    from mlflow.types import ColSpec, Schema

    return Schema([ColSpec("binary", "image")])


def example(root: Path, manifest: Manifest) -> Any:
    return [{"image": json.loads((root / ITEMS_FILE).read_bytes())[0]}]


def _feeds(runner: Runner, numbered: Sequence[Numbered]) -> Feeds:
    try:
        geometry = Geometry.model_validate(runner.options.get("geometry"))
    except ValidationError:
        raise BundleError("The bundle does not say how to resize an image. Export again.") from None
    pixels = [read_pixels(image, f"Image {index}", geometry) for index, image in numbered]
    return {runner.signature.inputs[0].name: np.stack(pixels)}


PREPROCESSING = Preprocessing(lambda runner, item: _feeds(runner, read_request(runner, item)), _DECODERS_DIFFER_BY)
