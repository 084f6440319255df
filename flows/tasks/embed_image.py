"""The recipe of a model that gives a vector for each picture."""

import io
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from flows.progress import step
from flows.recipe import Recipe
from flows.tasks.pretrained import library
from flows.tasks.pretrained.layout import cannot_reproduce
from flows.tasks.pretrained.loading import load_transformer
from flows.tasks.pretrained.picture_recipe import picture_model, picture_recipe
from flows.tasks.pretrained.wanted import Wanted
from registry.tasks import embed_image


def recipe(wanted: Wanted) -> Recipe:
    labelled = embed_image.read_examples(wanted.evaluation) if wanted.evaluation else None
    with step(f"Loading {wanted.source.name}"):
        transformer, left_out = load_transformer(wanted.folder)
    notes, is_pooled = [], not _lacks_its_pooler(transformer)
    if left_out:
        heads = dict.fromkeys(name.split(".")[0] for name in left_out)
        notes.append(f"The vectors come from before the model's head, which is left out: {', '.join(heads)}.")
    if not is_pooled:
        notes.append("The model was saved with no pooler, so the vector is its first token's. transformers' is random.")
    model = picture_model(wanted, transformer, "image_embedding", _pooled if is_pooled else _first_token)
    pictures = [Image.open(io.BytesIO(data)) for data in model.files]
    parts = {"model": transformer, "image_processor": model.processor}
    answers = library.pipeline_answers(wanted.folder, "image-feature-extraction", parts, pictures, pool=is_pooled)
    for found, vector in zip(answers, embed_image.predict(model.runner, model.files), strict=True):
        expected = np.ravel(found if is_pooled else found[0][0])
        if not np.allclose(vector, expected, atol=1e-4 * np.abs(expected).max()):
            raise cannot_reproduce("the vectors that transformers' pipeline gives for this model")
    facts = {"pooling": "pooler" if is_pooled else "cls", "dimensions": model.runner.signature.outputs[0].shape[1]}
    return picture_recipe("embed-image", model, facts, labelled, notes)


def _lacks_its_pooler(transformer: Any) -> bool:
    """A ViT classifier is saved without one, and loading then fills its place with zeros."""
    weights = [weight for name, weight in transformer.named_parameters() if name.startswith("pooler.")]
    return bool(weights) and not any(weight.any() for weight in weights)


def _pooled(output: Any) -> Tensor:
    if getattr(output, "pooler_output", None) is None:
        raise cannot_reproduce("one vector for each picture from a model that pools none")
    vectors: Tensor = output.pooler_output.flatten(1)  # A ResNet's keeps a height and a width of 1.
    return vectors


def _first_token(output: Any) -> Tensor:
    vectors: Tensor = output.last_hidden_state[:, 0]
    return vectors
