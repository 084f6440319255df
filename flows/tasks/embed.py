"""The recipe of a sentence encoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flows.progress import step
from flows.recipe import Recipe, TaskSetup
from flows.tasks.pretrained.identify import head_would_be_dropped
from flows.tasks.pretrained.layout import EncoderLayout, is_matryoshka, read_layout
from flows.tasks.pretrained.loading import is_trained_head, load_original_tokenizer, load_transformer, own_code_notes
from flows.tasks.pretrained.network import SentenceEncoder
from flows.tasks.pretrained.samples import InputForm
from flows.tasks.pretrained.text import length_limit, text_model
from flows.tasks.pretrained.text_recipe import text_recipe
from flows.tasks.pretrained.tokenizer import check_same_ids
from flows.tasks.pretrained.user_text import UserText, items_in, read_texts
from flows.tasks.pretrained.wanted import Wanted
from registry.inputs.text.pairs import read_pairs


def recipe(wanted: Wanted) -> Recipe:
    own, scored, identity = read_texts(wanted.calibration), None, None
    if file := wanted.evaluation:
        pairs = read_pairs(file.path, encoding=file.encoding, columns=file.columns)
        scored, identity = UserText(pairs.texts, pairs.summary, pairs.rows), pairs.identity
    with step(f"Loading {wanted.source.name}"):
        layout = read_layout(wanted.folder)
        transformer, left_out = load_transformer(layout.transformer)
        trained = [name for name in left_out if is_trained_head(name, layout.transformer)]
        if trained and not (layout.stated or wanted.drop_head):  # the config does not name every head
            raise head_would_be_dropped(f"{wanted.source.name} has a trained head ({', '.join(trained[:3])})", None)
        original = load_original_tokenizer(layout.transformer)
        module = SentenceEncoder(transformer, layout).eval()
    limit = length_limit(wanted.max_length, layout.max_length, original, transformer)
    layout = replace(layout, max_length=limit, prompts={**layout.prompts, **wanted.prompts})
    model = text_model(wanted, module, "sentence_embedding", original, layout, InputForm(max_batch=128))
    [output] = model.signature.outputs
    facts = {"pooling": "+".join(layout.pooling), "max_length": limit, "dimensions": output.shape[1]}
    count = check_same_ids(original, model.tokenizer, items_in(own, scored))
    report = {"encoder": {**facts, "tokenizer": model.tokenizer.text.tokenizer, "tokenizer_checked_on": count}}
    provenance = wanted.provenance(facts, metric_data=identity, notes=_notes(layout, original, left_out), report=report)
    options = {"matryoshka": True} if is_matryoshka(wanted.folder, layout) else {}
    return text_recipe(TaskSetup("embed", options=options), model, provenance, own, scored)


def _notes(layout: EncoderLayout, original: Any, left_out: Sequence[str]) -> list[str]:
    notes = own_code_notes(layout.transformer)
    if not layout.stated:
        pooling = "last-token" if layout.pooling == ("lasttoken",) else "masked mean"
        notes.append(f"The model has no modules.json, so it gets {pooling} pooling and no normalisation.")
        if original.chat_template:
            notes.append("Texts are encoded as they are, and not inside the tokenizer's chat template.")
    if left_out:
        heads = dict.fromkeys(name.split(".")[0] for name in left_out)
        notes.append(f"The vectors come from before the model's head, which is left out: {', '.join(heads)}.")
    return notes
