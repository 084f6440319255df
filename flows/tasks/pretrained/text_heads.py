"""What the recipes of text models with a trained head share."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from flows.progress import step
from flows.recipe import Recipe, TaskSetup
from flows.tasks.pretrained import library
from flows.tasks.pretrained.layout import EncoderLayout
from flows.tasks.pretrained.loading import load_original_tokenizer, load_with_head, own_code_notes
from flows.tasks.pretrained.samples import InputForm, queries_and_documents
from flows.tasks.pretrained.text import TextModel, length_limit, text_model
from flows.tasks.pretrained.text_recipe import text_recipe
from flows.tasks.pretrained.tokenizer import AWKWARD, check_same_ids, check_same_pairs
from flows.tasks.pretrained.user_text import UserText, items_in
from flows.tasks.pretrained.wanted import Wanted
from registry.bundle.signature import Axis
from registry.inputs.examples import identity_of
from registry.inputs.files import read_json
from registry.inputs.text.sentences import built_in_sentences
from registry.tasks import classify
from registry.tasks.preprocessing import preprocessing_files
from registry.tasks.runner import Options
from registry.tasks.texts import PREPROCESSING, WORKLOAD_TEXTS, logits_of
from registry.tasks.tokenizer import Item, texts_of

_MAX_BATCH = 64
_MAX_BATCH_OF_ONE_ROW = 8  # for a model that is served one row at a time, where only `run` sends batches
# The answers to these are compared with those of transformers' pipelines.
PAIRS = [("", WORKLOAD_TEXTS[0]), *itertools.pairwise(WORKLOAD_TEXTS[1:4]), (AWKWARD[3], AWKWARD[5])]
TEXTS = [*AWKWARD[:7], *WORKLOAD_TEXTS[2:5]]


class LogitsModule(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        logits = self.logits_in(self.transformer(input_ids=input_ids, attention_mask=attention_mask, **types))
        if logits.dim() == 3:  # nobody reads a padded token's logits, so they must not count in parity
            return logits * attention_mask.unsqueeze(2).to(logits.dtype)
        return logits

    def logits_in(self, output: Any) -> Tensor:
        logits: Tensor = output.logits
        return logits


def load(
    wanted: Wanted, loader: str, *, pairs_only: bool = False, wrapper: type[LogitsModule] = LogitsModule
) -> TextModel:
    """`loader` names one of transformers' Auto classes."""
    with step(f"Loading {wanted.source.name}"):
        transformer = load_with_head(wanted.folder, loader)
        original = load_original_tokenizer(wanted.folder)
    config = transformer.config
    if getattr(config, "pad_token_id", None) is None:  # A decoder's head finds a row's last token by it.
        config.pad_token_id = next(i for i in (original.pad_token_id, original.eos_token_id, 0) if i is not None)
    stated = read_json(wanted.folder / "sentence_bert_config.json").get("max_seq_length")
    limit = length_limit(wanted.max_length, stated, original, transformer.base_model, pairs=True)
    original.model_max_length = limit  # The pipelines cut there.
    layout = EncoderLayout(wanted.folder, max_length=limit, pad_id=config.pad_token_id)
    form = InputForm(_MAX_BATCH, pairs=pairs_only, pairs_only=pairs_only)
    model = text_model(wanted, wrapper(transformer).eval(), library.OUTPUT, original, layout, form)
    if not model.tokenizer.text.options["one_row"]:
        return model
    axes = {**model.signature.axes, "batch": Axis(min=1, opt=1, max=_MAX_BATCH_OF_ONE_ROW)}
    form = replace(form, max_batch=_MAX_BATCH_OF_ONE_ROW)
    return replace(model, form=form, signature=model.signature.replace(axes=axes))


def too_long(model: TextModel) -> str:
    return " ".join(itertools.islice(itertools.cycle(WORKLOAD_TEXTS), 8 + model.tokenizer.text.max_length // 8))


def pipeline_answers(model: TextModel, name: str, items: Sequence[Item], **keywords: Any) -> list[Any]:
    parts = {"model": model.module.transformer, "tokenizer": model.original}
    given = [item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]} for item in items]
    return library.pipeline_answers(model.wanted.folder, name, parts, given, **keywords)


def check_classifier(model: TextModel, options: Options, items: Sequence[Item], own: Sequence[Item]) -> None:
    """Hold the answers to `items`, and the tokens of the user's `own` pairs, to those of transformers.

    An item past the length limit is slow to run, and only its cut could differ, which the checks of tokens cover.
    """
    check_same_pairs(model.original, model.tokenizer, own)
    short = [item for item in items if too_long(model) not in texts_of(item)]
    items, runner = model.with_tokens(short), model.runner(options)
    raw = {"function_to_apply": "none"} if options["activation"] == "none" else {}
    expected = pipeline_answers(model, "text-classification", items, top_k=None, truncation=True, **raw)
    actual = [classify.predict(runner, [item], top_k=None, truncate=True)[0] for item in items]
    library.check_same_answers(items, expected, actual)


def spread(model: TextModel) -> float:
    """A raw score has no natural unit, so its errors are held to shares of its standard deviation."""
    texts = built_in_sentences().texts[::20]
    logits = logits_of(model.runner({}), queries_and_documents(texts) if model.form.pairs else texts, truncate=True)
    return float(f"{np.std(logits):.3g}")


def recipe(
    task: str,
    model: TextModel,
    options: Options,
    checked: Sequence[Item],
    own: UserText | None,
    scored: UserText | None,
) -> Recipe:
    """A load replays the preprocessing of the items whose answers were `checked`."""
    facts = {"task": task, "max_length": model.tokenizer.text.max_length}
    if "activation" in options:
        facts["activation"] = options["activation"]
    count = check_same_ids(model.original, model.tokenizer, items_in(own, scored))
    provenance = model.wanted.provenance(
        facts,
        metric_data=identity_of(scored.examples) if scored else None,
        notes=own_code_notes(model.wanted.folder),
        report={"model": {**facts, "tokenizer_checked_on": count, "answers_checked_on": len(checked)}},
    )
    replayed = preprocessing_files(checked, [PREPROCESSING.feeds(model.runner(options), item) for item in checked])
    model = replace(model, files={**model.files, **replayed})
    return text_recipe(TaskSetup(task, options=options), model, provenance, own, scored)
