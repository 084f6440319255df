"""A text model's recipe, with samples from the user's text and the built-in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flows.progress import log
from flows.recipe import Provenance, Recipe, TaskSetup
from flows.tasks.pretrained.samples import Batch, Batches, kind_of, make_batches, to_feeds
from flows.tasks.pretrained.text import TextModel
from flows.tasks.pretrained.user_text import UserText, items_in
from registry.inputs.text.sentences import built_in_sentences, built_in_texts

_SHOWN_CHARACTERS = 200  # of each evaluation text, in the manifest


def text_recipe(
    task: TaskSetup, model: TextModel, provenance: Provenance, own: UserText | None, scored: UserText | None
) -> Recipe:
    """`own` is the text to calibrate on. No item of `scored`, the text of the task's metric, becomes a sample."""
    for file in filter(None, (own, scored)):
        unit = next(unit for unit in ("sentences", "pairs", "rows") if unit in file.summary)
        log.info("Read %s %s from %s.", file.summary[unit], unit, file.summary["file"])
    built_in, signature = built_in_texts(), model.signature
    batches = make_batches(model.tokenizer, model.form, items_in(own), built_in, items_in(scored))
    report = {"calibration": {**(own or built_in_sentences()).summary, "built_in_sentences": batches.built_in}}
    if scored:
        report["eval"] = dict(scored.summary)
    typical = {"batch": len(batches.typical), "length": max(len(row.ids) for row in batches.typical)}
    provenance = replace(
        provenance,
        notes=[*_notes(model, own, batches), *provenance.notes],
        report={**report, **provenance.report},
        built_in_samples=own is None,
    )
    task = replace(
        task,
        text=model.tokenizer.text,
        examples=scored.examples if scored else (),
        search_kinds=list(map(kind_of, batches.search)),
    )
    recipe = Recipe(
        model.module,
        samples=_feeds(model, [batches.typical]),
        axes={spec.name: {0: "batch", 1: "length"} for spec in signature.inputs},
        ranges={name: (axis.min, typical[name], axis.max) for name, axis in signature.axes.items()},
        outputs=[signature.outputs[0].name],
        calibration=_feeds(model, batches.calibration),
        search=_feeds(model, batches.search),
        files=model.files,
        task=task,
        provenance=provenance,
    )
    complete = _with_evaluation(recipe, model, batches.evaluation)

    def without_user_text() -> Recipe:
        if own is None:
            return complete
        stand_ins = make_batches(model.tokenizer, model.form, (), built_in, ())
        return _with_evaluation(complete, model, stand_ins.evaluation)

    return replace(complete, without_user_text=without_user_text)


def _with_evaluation(recipe: Recipe, model: TextModel, batches: Sequence[Batch]) -> Recipe:
    shown = [[row.text[:_SHOWN_CHARACTERS] for row in batch] for batch in batches]
    task = replace(recipe.task, evaluation_texts=shown, evaluation_kinds=list(map(kind_of, batches)))
    return replace(recipe, evaluation=_feeds(model, batches), task=task)


def _feeds(model: TextModel, batches: Sequence[Batch]) -> list[Any]:
    return [to_feeds(batch, model.signature, model.tokenizer) for batch in batches]


def _notes(model: TextModel, own: UserText | None, batches: Batches) -> list[str]:
    notes = []
    if own is None:
        notes.append(
            f"No --calibration file was given, so {batches.built_in} built-in, model-written texts were used. "
            "Pass text like your own for evidence that speaks of it."
        )
    else:
        name = own.summary["file"]
        if batches.built_in:
            notes.append(
                f"{name} gave {batches.own} distinct texts, too few to calibrate, search and evaluate apart, "
                f"so {batches.built_in} built-in, model-written ones were added."
            )
        ids = [token for found in model.tokenizer.tokens(own.items) for token in found.ids]
        share = ids.count(model.original.unk_token_id) / max(len(ids), 1)
        if share > 0.1:
            notes.append(f"{share:.0%} of the tokens in {name} are unknown to this model.")
    if model.tokenizer.text.tokenizer == "mecab" and "mecab_dic" not in (model.original.mecab_kwargs or {}):
        notes.append(
            "The model names no MeCab dictionary, so it gets unidic_lite, as in transformers 5. If it was trained "
            'with ipadic, put "mecab_kwargs": {"mecab_dic": "ipadic"} in its tokenizer_config.json.'
        )
    return notes
