"""The recipes of a speech recognizer, by its family."""

import pkgutil

from flows.recipe import Recipes
from flows.tasks.pretrained.layout import cannot_reproduce
from flows.tasks.pretrained.loading import load_config
from flows.tasks.pretrained.wanted import Wanted
from flows.tasks.transcribe.speech import load_extractor
from registry.errors import InputError

# By the class of the model's feature extractor. Each takes a Wanted.
_FAMILIES = {
    "Wav2Vec2FeatureExtractor": "flows.tasks.transcribe.ctc:recipe",
    "WhisperFeatureExtractor": "flows.tasks.transcribe.whisper:recipe",
}


def recipe(wanted: Wanted) -> Recipes:
    if wanted.max_length:
        raise InputError("A length limit is for text, and this model takes audio of any length. Leave it out.")
    kind = type(load_extractor(wanted.folder)).__name__
    if kind not in _FAMILIES:
        raise cannot_reproduce(f"the features of a {kind}, in a {load_config(wanted.folder).model_type} model")
    recipes: Recipes = pkgutil.resolve_name(_FAMILIES[kind])(wanted)
    return recipes
