"""Calls at the ends of every range, and with padding. A case is one ordinary text, so no case makes them."""

from collections.abc import Sequence

import numpy as np

from registry.tasks.decoding import PAST, PRESENT
from registry.tasks.generate import MOST_ROWS, padded
from registry.tasks.logit_rules import GenerationConfig
from registry.tasks.runner import Runner
from registry.tensors import MASK, Feeds

_REAL_STEPS = 8  # a longer cache repeats these, since the checkpoint would take minutes to fill it


def edge_calls(runner: Runner, config: GenerationConfig, texts: Sequence[str]) -> dict[str, list[Feeds]]:
    """The inputs by graph. `texts` are a few of different lengths."""
    tokenizer = runner.tokenizer
    assert tokenizer is not None
    ordinary = tokenizer.encode(texts)
    [empty, longest] = tokenizer.encode(["", " ".join([*texts] * tokenizer.text.max_length)])
    words = " ".join(texts).split() * MOST_ROWS
    batches = [
        ([empty or longest[:1]], 0),
        ([longest], 2),
        (ordinary, 3),
        (tokenizer.encode(words[:MOST_ROWS]), 1),
        (ordinary[:1], config.most_new_tokens),
    ]
    calls: dict[str, list[Feeds]] = {"encoder": [], "decoder": []}
    for rows, past in batches:
        feeds = padded(runner, rows)
        calls["encoder"].append(feeds)
        calls["decoder"].append(_decoder_call(runner, feeds, config.start, min(past, config.most_new_tokens - 1)))
    return calls


def _decoder_call(runner: Runner, encoder_feeds: Feeds, start: int, past: int) -> Feeds:
    mask = encoder_feeds[MASK]
    fixed = {**runner.graphs["encoder"].run(encoder_feeds), MASK: mask}
    ids, cache = np.full((len(mask), 1), start, np.int64), {}
    for name, (heads, size) in runner.options["cache"].items():
        cache[name] = np.zeros((len(mask), heads, 0, size), np.float32)
    for _ in range(min(past, _REAL_STEPS)):
        outputs = runner.graphs["decoder"].run({**fixed, "ids": ids, **cache})
        ids = outputs["logits"].argmax(axis=1, keepdims=True)
        cache = {name: outputs[PRESENT + name.removeprefix(PAST)] for name in cache}
    positions = np.arange(past) % _REAL_STEPS
    return {**fixed, "ids": ids, **{name: array.take(positions, axis=2) for name, array in cache.items()}}
