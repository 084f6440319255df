"""The texts that an export of a text generator calibrates, searches and evaluates on."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from registry.inputs.examples import sample
from registry.inputs.text.sentences import built_in_sentences
from registry.tasks.tokenizer import Tokenizer

_BUILT_IN = 72  # the recorder deals them in turn to calibration, search and evaluation
_MOST_OWN = 120
_WORDS = range(9, 41)  # of a built-in sentence


def built_in_texts(config: Any, tokenizer: Tokenizer) -> list[str]:
    """English sentences. T5 says little unless it is told its task, so they get the prefixes that its config names."""
    tasks = (getattr(config, "task_specific_params", None) or {}).values()
    prefixes = [task["prefix"] for task in tasks if isinstance(task, dict) and task.get("prefix")]
    english = [text for text in built_in_sentences().texts if text.isascii() and len(text.split()) in _WORDS]
    sentences, _ = sample(english, _BUILT_IN)
    # Three in a row share a prefix, so that each set has every one.
    in_turn = itertools.cycle([prefix for prefix in prefixes for _ in range(3)] or [""])
    return [_fitted(prefix + text, tokenizer) for prefix, text in zip(in_turn, sentences, strict=False)]


def own_texts(texts: Sequence[Any], scored: Collection[str], tokenizer: Tokenizer) -> list[str]:
    """A sample of the user's distinct texts, less those that the metric is scored on."""
    kept, _ = sample((text for text in dict.fromkeys(texts) if text not in scored), _MOST_OWN)
    return list(dict.fromkeys(_fitted(text, tokenizer) for text in kept))


def _fitted(text: str, tokenizer: Tokenizer) -> str:
    while len(tokenizer.whole(text)) > tokenizer.text.max_length:
        text = text[: len(text) * 9 // 10]
    return text
