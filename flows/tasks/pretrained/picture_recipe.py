"""What the recipes of models that take pictures share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flows.progress import log
from flows.recipe import Recipe, TaskSetup
from flows.tasks.pretrained import library
from flows.tasks.pretrained.image_processor import Colours, colours_of, geometry_of
from flows.tasks.pretrained.layout import cannot_reproduce
from flows.tasks.pretrained.loading import load_image_processor, own_code_notes
from flows.tasks.pretrained.pictures import ROWS, awkward_files, generated_sets, split_photographs
from flows.tasks.pretrained.wanted import Wanted
from registry.bundle.files import sha256_of
from registry.bundle.signature import Axis, Signature, TensorSpec
from registry.errors import InputError
from registry.inputs.images import ClassFolders, find_images
from registry.tasks.images import Geometry, open_image, to_base64, to_pixels
from registry.tasks.pictures import PREPROCESSING
from registry.tasks.preprocessing import preprocessing_files
from registry.tasks.runner import Runner
from registry.tensors import Array

_INPUT = "pixels"
_MAX_BATCH = 16


class PictureModule(nn.Module):
    """uint8 `[batch, height, width, 3]` to one row each. Bytes are a quarter of the size to store and to send."""

    def __init__(
        self, transformer: nn.Module, colours: Colours, width: int, read_output: Callable[[Any], Tensor]
    ) -> None:
        super().__init__()
        self.transformer, self.reverses_channels, self.read_output = transformer, colours.is_bgr, read_output
        self.scale = nn.Buffer(torch.tensor(colours.scale, dtype=torch.float32).expand(width, 3).flatten())
        self.shift = nn.Buffer(torch.tensor(colours.shift, dtype=torch.float32).expand(width, 3).flatten())

    def normalized(self, pixels: Tensor) -> Tensor:
        """It works on whole lines. int8 keeps the channels last, and ONNX Runtime is slow on three values at a time."""
        lines = (pixels[..., [2, 1, 0]] if self.reverses_channels else pixels).flatten(2).float()
        return (lines * self.scale + self.shift).reshape_as(pixels).permute(0, 3, 1, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.read_output(self.transformer(pixel_values=self.normalized(pixels)))


@dataclass(frozen=True)
class PictureModel:
    wanted: Wanted
    module: PictureModule
    processor: Any  # transformers'
    geometry: Geometry
    runner: Runner  # over torch
    files: Sequence[bytes]  # on which the answers are compared with transformers'


def picture_model(
    wanted: Wanted, transformer: nn.Module, output: str, read_output: Callable[[Any], Tensor], **options: Any
) -> PictureModel:
    """`read_output` takes the graph's `output` from the transformer's, and `options` are the task's own."""
    given = filter(None, (wanted.calibration, wanted.evaluation))
    if wanted.max_length or any(file.encoding or file.columns for file in given):
        raise InputError("A length limit, an encoding and columns are for text, and this model takes images.")
    processor, files = load_image_processor(wanted.folder), awkward_files()
    geometry = geometry_of(processor)
    module = PictureModule(transformer, colours_of(processor), geometry.size[1], read_output).eval()
    for data in files:
        picture = open_image(data, "A built-in picture")
        expected = processor(images=picture, return_tensors="pt")["pixel_values"]
        actual = module.normalized(torch.tensor(to_pixels(picture, geometry))[None])
        if expected.shape != actual.shape or not torch.allclose(expected, actual, atol=1e-4):
            raise cannot_reproduce(f"{type(processor).__name__}, which does more than resize, crop and normalize")
    run = library.running(module, output)
    try:
        width = run({_INPUT: np.zeros((1, *geometry.size, 3), np.uint8)})[output].shape[1]
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The model does not run on one picture, so its parts do not fit: {error}") from None
    signature = Signature(
        inputs=(TensorSpec(name=_INPUT, dtype="uint8", shape=("batch", *geometry.size, 3)),),
        outputs=(TensorSpec(name=output, dtype="float32", shape=("batch", width)),),
        axes={"batch": Axis(min=1, opt=1, max=_MAX_BATCH)},
    )
    runner = Runner.of_graph(run, signature, options={**options, "geometry": geometry.model_dump(mode="json")})
    return PictureModel(wanted, module, processor, geometry, runner, files)


def picture_recipe(
    task: str,
    model: PictureModel,
    facts: Mapping[str, object],
    labelled: ClassFolders | None,
    notes: Sequence[str] = (),
) -> Recipe:
    """No picture of `labelled`, those of the task's metric, becomes a sample."""
    wanted, geometry, runner = model.wanted, model.geometry, model.runner
    own = wanted.calibration
    photographs = find_images(own.path) if own else []
    facts = {"task": task, "size": "x".join(map(str, geometry.size)), **facts}
    report: dict[str, object] = {"model": {**facts, "answers_checked_on": len(model.files)}}
    if labelled:
        log.info("Read %(images)s images of %(classes)s classes from %(file)s.", labelled.summary)
        report["eval"] = labelled.summary
        photographs = [path for path in photographs if sha256_of(path) not in labelled.digests]
    sets, count = split_photographs(photographs, geometry) if own else (generated_sets(geometry), 0)
    replayed = [to_base64(data) for data in model.files[:2]]
    complete = Recipe(
        model.module,
        [{_INPUT: sets[0][0][None]}],
        axes={_INPUT: {0: "batch"}},
        ranges={"batch": (1, 1, _MAX_BATCH)},
        outputs=[runner.signature.outputs[0].name],
        calibration=_batches(sets[0], 2),
        search=_batches(sets[1], 2),
        evaluation=_evaluation(sets[2]),
        files=preprocessing_files(replayed, [PREPROCESSING.feeds(runner, item) for item in replayed]),
        task=TaskSetup(task, options=runner.options, examples=labelled.examples if labelled else ()),
        provenance=wanted.provenance(
            facts,
            metric_data=labelled.identity if labelled else None,
            notes=[*_notes(count, sum(map(len, sets))), *notes, *own_code_notes(wanted.folder)],
            report=report | {"calibration": {"images": len(photographs), "sampled": count}},
            built_in_samples=not own,
        ),
    )
    if not own:
        return complete
    return replace(
        complete, without_user_text=lambda: replace(complete, evaluation=_evaluation(generated_sets(geometry)[2]))
    )


def _batches(rows: Sequence[Array], size: int) -> list[Any]:
    return [{_INPUT: np.stack(rows[start : start + size])} for start in range(0, len(rows), size)]


def _evaluation(rows: Sequence[Array]) -> list[Any]:
    """Batches of 1, 2 and 3 are what a load replays. The largest ends the range."""
    return [
        *_batches(rows[:1], 1),
        *_batches(rows[1:3], 2),
        *_batches(rows[3:-_MAX_BATCH], 3),
        *_batches(rows[-_MAX_BATCH:], _MAX_BATCH),
    ]


def _notes(photographs: int, rows: int) -> list[str]:
    if not photographs:
        return [
            f"No --calibration folder was given, so {rows} generated pictures were used. They show that the graph is "
            "right, but say little about int8 on photographs. Pass pictures like your own."
        ]
    if photographs < rows:
        return [f"The {rows} samples are crops of only {photographs} pictures. {3 * max(ROWS)} would need no crop."]
    return []
