"""What the recipes of all text models share: the length limit, the signature, and whether rows may share a batch."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from flows.tasks.pretrained.layout import EncoderLayout
from flows.tasks.pretrained.library import running
from flows.tasks.pretrained.loading import position_limit
from flows.tasks.pretrained.samples import InputForm
from flows.tasks.pretrained.tokenizer import convert_tokenizer
from flows.tasks.pretrained.wanted import Wanted
from registry.bundle.signature import Axis, Signature, TensorSpec
from registry.errors import InputError
from registry.tasks.batching import pad, unpadded
from registry.tasks.runner import Options, Runner
from registry.tasks.texts import WORKLOAD_TEXTS
from registry.tasks.tokenizer import Item, Tokenizer
from registry.tensors import MASK, Array

_MOST_ATTENTION_BYTES = 2**30  # of one text's attention scores in one layer, unless --max-length asks for more
_MODEL_ERRORS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class TextModel:
    wanted: Wanted
    module: Any  # takes ids and a mask, and has the transformers model as its `transformer`
    original: Any  # transformers' tokenizer
    tokenizer: Tokenizer
    files: Mapping[str, bytes]  # carry the tokenizer in a bundle
    signature: Signature  # its typical sizes are not yet known
    form: InputForm

    @property
    def config(self) -> Any:
        return self.module.transformer.config

    def runner(self, options: Options) -> Runner:
        run = running(self.module, self.signature.outputs[0].name)
        return Runner.of_graph(run, self.signature, self.tokenizer, options=options)

    def with_tokens(self, items: Sequence[Item]) -> list[Item]:
        """Models and pipelines fail on an item that has no token at all."""
        return [item for item, found in zip(items, self.tokenizer.tokens(items), strict=True) if found.ids]


def length_limit(asked: int | None, stated: int | None, original: Any, transformer: Any, *, pairs: bool = False) -> int:
    positions = position_limit(transformer)
    if asked is not None:
        if positions is not None and asked > positions:
            raise InputError(f"A max_length of {asked} is more than the {positions} positions that the model has.")
        least = original.num_special_tokens_to_add(pair=pairs) + 2
        if asked < least:
            raise InputError(f"A max_length of {asked} leaves no room for text. It must be at least {least}.")
        return asked
    own = int(stated or original.model_max_length)
    own = min(own, positions or own)
    if 4 * getattr(transformer.config, "num_attention_heads", 12) * own**2 > _MOST_ATTENTION_BYTES:
        limit = f"a length limit of {own} tokens, which is too long to measure" if own < 10**9 else "no length limit"
        raise InputError(f"The model has {limit}. Give max_length (--max-length), the tokens to keep, such as 512.")
    return own


def text_model(
    wanted: Wanted, module: Any, output: str, original: Any, layout: EncoderLayout, form: InputForm
) -> TextModel:
    """`layout` holds the length limit that was decided on."""
    tokenizer, files = convert_tokenizer(original, layout)
    rows = module.transformer.get_input_embeddings().num_embeddings
    if original.vocab_size > rows:
        raise InputError(
            f"The tokenizer has {original.vocab_size} tokens and the model only {rows}, so they do not belong together."
        )
    names = ["input_ids", MASK]
    takes_types = "token_type_ids" in inspect.signature(module.transformer.forward).parameters
    if takes_types and "token_type_ids" in original("a"):
        names.append("token_type_ids")
    ids = torch.tensor(tokenizer.encode(["A short sentence."]))
    try:
        with torch.no_grad():
            width = module(ids, torch.ones_like(ids)).shape[-1]
    except _MODEL_ERRORS as error:
        raise InputError(f"The model does not run on one sentence, so its parts do not fit: {error}") from None
    shortest = max(original.num_special_tokens_to_add(pair=form.pairs_only), 1)
    signature = Signature(
        inputs=tuple(TensorSpec(name=name, dtype="int64", shape=("batch", "length")) for name in names),
        outputs=(TensorSpec(name=output, dtype="float32", shape=("batch", width)),),
        axes={
            "batch": Axis(min=1, opt=1, max=form.max_batch),
            "length": Axis(min=shortest, opt=shortest, max=tokenizer.text.max_length),
        },
    )
    model = TextModel(wanted, module, original, tokenizer, files, signature, form)
    options = {**tokenizer.text.options, "one_row": not _same_in_batches(model)}
    return replace(model, tokenizer=replace(tokenizer, text=tokenizer.text.replace(options=options)))


def _same_in_batches(model: TextModel) -> bool:
    """Whether each case gets the same output alone as beside other lengths, special tokens and pairs."""
    short, question, sentence = WORKLOAD_TEXTS[:3]
    special = " a ".join(model.original.all_special_tokens[:8])
    long = " ".join(WORKLOAD_TEXTS * 8)  # about 1,000 tokens; some models attend differently in long rows
    mixed: list[Item] = [short, "", question, sentence, special, (question, sentence), (short, special)]
    for items in (mixed, [question, long]):
        cases, expected = [], []
        for item in model.with_tokens(items):
            with contextlib.suppress(*_MODEL_ERRORS):  # a model need not take every case, such as a pair
                expected += _outputs(model, [item])
                cases.append(item)
        try:
            together = _outputs(model, cases)
        except _MODEL_ERRORS:
            return False
        for want, got in zip(expected, together, strict=True):
            scale = min(float(np.abs(want).max(initial=0)), 1)
            if not np.allclose(got, want, rtol=1e-5, atol=1e-4 * scale):
                return False
    return True


def _outputs(model: TextModel, items: Sequence[Item]) -> list[Array]:
    """Each item's output from one batch, less that of its padding."""
    text, encodings = model.tokenizer.text, list(model.tokenizer.tokens(items))
    feeds = pad([found.ids for found in encodings], model.signature, text, [found.type_ids for found in encodings])
    [outputs] = model.runner({}).run(feeds).values()
    if outputs.ndim == 2:
        return list(outputs)
    return [row[unpadded(text, len(found), len(row))] for row, found in zip(outputs, encodings, strict=True)]
