"""A first recipe for a model that no task takes by name. It exports the model's tensors."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from flows.tasks.pretrained.layout import architecture_of
from flows.tasks.pretrained.loading import load_config
from registry.bundle.manifest import Source
from registry.errors import RegistryError

_COMMAND = "ortship export-module"
_RECIPE = """\
import torch
import transformers

import flows

MODEL = {model!r}


def recipe():
{caveat}    model = transformers.{loader}.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    model.config.use_cache = False
{setup}
    samples = []
    for index in range(8):  # Replace these made-up inputs with real ones: int8 is calibrated and judged on them.
        sample = {{}}
{sample}
        samples.append(sample)
    return flows.Recipe(model, samples)
"""


class _Lines(NamedTuple):
    """The recipe's code for one kind of input."""

    once: Sequence[str]
    for_each_sample: Sequence[str]  # of two rows


_TEXT = _Lines(
    [
        "tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)",
        "tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token",
        'words = "The old bridge will close in March while engineers repair two of its five piers".split()',
    ],
    [
        'texts = [" ".join(words[index:]), " ".join(words[: index + 2])]',
        'sample.update(tokenizer(texts, padding=True, return_tensors="pt"))',
    ],
)
_PICTURES = _Lines(
    ['processor = transformers.AutoImageProcessor.from_pretrained(MODEL, backend="pil")'],
    [
        "pictures = list(torch.randint(0, 256, (2, 240, 320, 3), dtype=torch.uint8).numpy())",
        'sample["pixel_values"] = processor(images=pictures, return_tensors="pt")["pixel_values"]',
    ],
)
_AUDIO = _Lines(
    ["extractor = transformers.AutoFeatureExtractor.from_pretrained(MODEL)"],
    [
        "clips = list(0.1 * torch.randn(2, extractor.sampling_rate + 1000 * index).numpy())",
        'sample.update(extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt"))',
    ],
)
_DECODER = _Lines([], ['sample["decoder_input_ids"] = torch.randint(4, 20, (2, 3 + index % 3))'])
_CHOICES = "sample = {name: tensor[None] for name, tensor in sample.items()}  # one question with two choices"
_INPUTS = {  # by the model's name for each
    "input_ids": _TEXT,
    "pixel_values": _PICTURES,
    "input_values": _AUDIO,
    "input_features": _AUDIO,
    "decoder_input_ids": _DECODER,
}


@contextlib.contextmanager
def with_starter_recipe(folder: Path, source: Source) -> Iterator[None]:
    """Every refusal that sends the user to a recipe gets one as its note, where transformers can load the model."""
    try:
        yield
    except RegistryError as error:
        if _COMMAND in str(error) and (recipe := starter_recipe(folder, source)):
            error.add_note(f"To start, save this as recipe.py and run `{_COMMAND} --recipe recipe.py`:\n\n{recipe}")
        raise


def starter_recipe(folder: Path, source: Source) -> str | None:
    try:
        config = load_config(folder)
    except RegistryError:
        return None
    loader, caveat = architecture_of(folder), ""
    kind: Any = getattr(transformers, loader, None)
    if not (inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel)):
        loader, kind = "AutoModel", transformers.MODEL_MAPPING.get(type(config), None)
        caveat = "    # transformers does not know this model's class, so this leaves out any head. Add yours.\n"
    taken = inspect.signature(kind.forward).parameters if hasattr(kind, "forward") else {}
    setup: list[str] = []
    sample: list[str] = []
    for name, (once, each) in _INPUTS.items():
        if name in taken:
            setup += once
            sample += each
    if not setup:
        return None
    if loader.endswith("ForMultipleChoice"):
        sample.append(_CHOICES)
    return _RECIPE.format(
        model=source.name if source.revision else str(folder.resolve()),
        caveat=caveat,
        loader=loader,
        setup="\n".join(f"    {line}" for line in setup),
        sample="\n".join(f"        {line}" for line in sample),
    )
