"""The recipe of a token classifier."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from flows.recipe import Recipe
from flows.tasks.pretrained import library, text_heads
from flows.tasks.pretrained.heads import labels_of
from flows.tasks.pretrained.layout import cannot_reproduce
from flows.tasks.pretrained.text import TextModel
from flows.tasks.pretrained.user_text import UserText, read_texts
from flows.tasks.pretrained.wanted import Wanted
from registry.tasks import tag
from registry.tasks.entities import joins_a_word
from registry.tasks.runner import Options
from registry.tasks.tokenizer import Tokenizer


def recipe(wanted: Wanted) -> Recipe:
    own, scored = read_texts(wanted.calibration), None
    model = text_heads.load(wanted, "AutoModelForTokenClassification")
    if model.tokenizer.split_words:
        raise cannot_reproduce("a tagger whose tokenizer does not say where in the text each token lies")
    options = {
        "labels": labels_of(model.config),
        "activation": "softmax",
        "unknown_id": model.original.unk_token_id,
        "added_ids": model.tokenizer.encode([""])[0],
        "later_pieces": _later_pieces(model.tokenizer),
    }
    items = model.with_tokens([*text_heads.TEXTS, text_heads.too_long(model)])
    _check_tagger(model, options, items)
    if wanted.evaluation:
        examples, summary = tag.read_examples(wanted.evaluation, model.runner(options))
        scored = UserText([example.text for example in examples], summary, examples)
    return text_heads.recipe("tag", model, options, items, own, scored)


def _later_pieces(tokenizer: Tokenizer) -> str:
    """The gates see ids and no text. A token continues a word if it is decoded with no gap after another."""
    backend = tokenizer.backend
    twice = backend.decode_batch([[id_, id_] for id_ in range(backend.get_vocab_size())])
    once = backend.decode_batch([[id_] for id_ in range(backend.get_vocab_size())])
    flags = []
    for double, single in zip(twice, once, strict=True):
        added = double[len(single) :]
        is_part_of_a_character = added.startswith("\ufffd")  # It may be the first byte of a word.
        flags.append(bool(added) and joins_a_word(added[0]) and not is_part_of_a_character)
    return base64.b64encode(np.packbits(flags).tobytes()).decode()


def _check_tagger(model: TextModel, options: Options, texts: Sequence[Any]) -> None:
    """Token by token, since the pipeline knows words only in WordPiece, and entities only by B- and I-."""
    expected = []
    for found in text_heads.pipeline_answers(model, "token-classification", texts, ignore_labels=[]):
        expected.append([{key: token[key] for key in ("entity", "score", "start", "end")} for token in found])
    actual = []
    for tokens, scores in tag.token_scores(model.runner(options), texts, truncate=True):
        found = []
        for token, row in zip(tokens, scores, strict=True):
            label = options["labels"][row.argmax()]
            found.append({"entity": label, "score": row.max(), "start": token.start, "end": token.end})
        actual.append(found)
    library.check_same_answers(texts, expected, actual)
