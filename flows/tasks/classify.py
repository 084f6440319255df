"""The recipe of a text classifier."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flows.recipe import Recipe
from flows.tasks.pretrained import text_heads
from flows.tasks.pretrained.heads import labels_of, pipeline_activation
from flows.tasks.pretrained.samples import queries_and_documents
from flows.tasks.pretrained.user_text import UserText, items_in, read_texts_or_pairs
from flows.tasks.pretrained.wanted import Wanted
from registry.tasks import classify, zero_shot
from registry.tasks.tokenizer import Item

_TOPICS = ("travel", "sport", "politics", "science", "food", "money", "a complaint", "a question", "positive", "urgent")


def recipe(wanted: Wanted) -> Recipe:
    own, scored = read_texts_or_pairs(wanted.calibration, any_two=False), None
    model = text_heads.load(wanted, "AutoModelForSequenceClassification")
    options: dict[str, Any] = {"labels": labels_of(model.config), "activation": pipeline_activation(model.config)}
    if wanted.evaluation:
        found = classify.read_examples(wanted.evaluation, options)
        scored = UserText([item for item, _ in found.rows], found.summary, found.rows)
    is_nli = any("entail" in label.lower() for label in options["labels"])
    options["pairs"] = is_nli or any(isinstance(item, tuple) for item in items_in(own, scored))
    form = replace(model.form, pairs=options["pairs"], make_pairs=premises_and_hypotheses if is_nli else None)
    model = replace(model, form=form)
    items: list[Item] = [*text_heads.TEXTS, text_heads.too_long(model), *text_heads.PAIRS]
    text_heads.check_classifier(model, options, items, items_in(own, scored))
    if options["activation"] == "none":
        options["spread"] = text_heads.spread(model)
    return text_heads.recipe("classify", model, options, items, own, scored)


def premises_and_hypotheses(texts: Sequence[str]) -> list[Item]:
    """Two pairs for each text. Every second one is as `candidate_labels` makes it, of a topic or of the text's word."""
    chance, pairs = random.Random(0), list[Item]()
    for index, pair in enumerate(queries_and_documents(texts)):
        text = texts[index % len(texts)]
        label = chance.choice([chance.choice(_TOPICS), max(text.split() or [""], key=len)[:20]])
        pairs.append((text, zero_shot.TEMPLATE.format(label)) if index % 2 else (pair[1], pair[0]))
    return pairs
