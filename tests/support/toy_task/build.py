"""The recipes of the task `reply`, from a folder that holds tokenizer.json and model.safetensors."""

import itertools

import tokenizers
from safetensors.torch import load_model
from torch import nn

from flows.prepare.recorder import in_turn, recorded_recipes, torch_runner
from flows.recipe import Provenance, Recipe, TaskSetup
from registry.bundle.manifest import Text
from registry.inputs.text.sentences import read_sentences
from registry.tasks.tokenizer import TOKENIZER_FILE, Tokenizer
from tests.support.toy_task.serving import REPLY_WORDS

WORDS = ["[UNK]", "the", "a", "cat", "dog", "sat", "ran", "on", "mat", "far", "home"]
_WIDTH = 32
_MAX_LENGTH = 12


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(len(WORDS), _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, ids):
        return self.mix(self.words(ids).mean(1))


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(len(WORDS), _WIDTH), nn.Linear(_WIDTH, len(WORDS))

    def forward(self, meaning, said):
        return self.head(meaning + self.words(said).sum(1))


def new_model():
    return nn.ModuleDict({"reader": Reader(), "speaker": Speaker()})


def recipe(wanted):
    model = new_model().eval()
    load_model(model, wanted.folder / "model.safetensors")
    backend = tokenizers.Tokenizer.from_file(str(wanted.folder / "tokenizer.json"))
    backend.enable_truncation(_MAX_LENGTH)
    shared = {"files": {TOKENIZER_FILE: backend.to_str().encode()}, "provenance": Provenance(wanted.source)}
    graphs = {
        "reader": Recipe(
            model["reader"],
            (),
            ranges={"length": (1, _MAX_LENGTH)},
            axes={"ids": {1: "length"}},
            outputs=["meaning"],
            **shared,
        ),
        "speaker": Recipe(
            model["speaker"],
            (),
            ranges={"words": (1, REPLY_WORDS)},
            axes={"said": {1: "words"}},
            outputs=["logits"],
            **shared,
        ),
    }
    built_in = []
    for start, length in itertools.product(range(1, 4), range(1, _MAX_LENGTH + 1)):
        built_in.append(" ".join((WORDS * 2)[start : start + length]))
    own = read_sentences(wanted.calibration.path).texts if wanted.calibration else ()
    text = Text(max_length=_MAX_LENGTH)
    setup, stand_ins = TaskSetup("reply", text), in_turn(built_in).evaluation if own else ()
    runner = torch_runner(graphs, setup, Tokenizer(backend, text))
    return recorded_recipes(graphs, setup, runner, in_turn(own or built_in), stand_ins)
