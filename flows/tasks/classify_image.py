"""The recipe of an image classifier."""

import io
from operator import attrgetter

from PIL import Image

from flows.progress import step
from flows.recipe import Recipe
from flows.tasks.pretrained import library
from flows.tasks.pretrained.heads import labels_of, pipeline_activation
from flows.tasks.pretrained.loading import load_with_head
from flows.tasks.pretrained.picture_recipe import picture_model, picture_recipe
from flows.tasks.pretrained.wanted import Wanted
from registry.inputs.images import read_class_folders
from registry.tasks import classify_image


def recipe(wanted: Wanted) -> Recipe:
    with step(f"Loading {wanted.source.name}"):
        transformer = load_with_head(wanted.folder, "AutoModelForImageClassification")
    labels, activation = labels_of(transformer.config), pipeline_activation(transformer.config)
    labelled = read_class_folders(wanted.evaluation.path, labels) if wanted.evaluation else None
    model = picture_model(
        wanted, transformer, library.OUTPUT, attrgetter("logits"), labels=labels, activation=activation
    )
    pictures = [Image.open(io.BytesIO(data)) for data in model.files]
    parts = {"model": transformer, "image_processor": model.processor}
    answers = library.pipeline_answers(wanted.folder, "image-classification", parts, pictures, top_k=len(labels))
    library.check_same_answers(pictures, answers, classify_image.predict(model.runner, model.files, top_k=None))
    return picture_recipe("classify-image", model, {"activation": activation}, labelled)
