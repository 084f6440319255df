"""The recipes of an encoder-decoder model of text, held to transformers from the text to the answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flows.prepare.recorder import in_turn, recorded_recipes, torch_runner
from flows.progress import log, step
from flows.recipe import Provenance, Recipe, Recipes, TaskSetup
from flows.tasks.generate.edge_calls import edge_calls
from flows.tasks.generate.generation_config import generation_config_of
from flows.tasks.generate.graphs import cache_option, graphs_of
from flows.tasks.generate.texts import built_in_texts, own_texts
from flows.tasks.pretrained.layout import EncoderLayout, cannot_reproduce
from flows.tasks.pretrained.loading import load_original_tokenizer, load_with_head, own_code_notes, reading
from flows.tasks.pretrained.text import length_limit
from flows.tasks.pretrained.tokenizer import AWKWARD, check_same_ids, convert_tokenizer
from flows.tasks.pretrained.user_text import UserText, items_in, read_texts
from flows.tasks.pretrained.wanted import Wanted
from registry.errors import ExportError, InputError
from registry.inputs.text.targets import Targets, read_targets
from registry.tasks import generate
from registry.tasks.preprocessing import preprocessing_files
from registry.tasks.runner import Runner
from registry.tasks.texts import EXAMPLE_TEXTS
from registry.tensors import Feeds

_TASK = "generate"
_CHECKED_TOKENS = 12
_BATCH_TEXTS = 4
_GOLDEN_STRIDE = 5  # a call holds whole caches, so only every fifth is kept; it shares no factor with a case's three


def recipe(wanted: Wanted) -> Recipes:
    given = read_texts(wanted.calibration)
    scored = read_targets(wanted.evaluation) if wanted.evaluation else None
    with step(f"Loading {wanted.source.name}"):
        original = load_original_tokenizer(wanted.folder)
        model = load_with_head(wanted.folder, "AutoModelForSeq2SeqLM")
    if original.vocab_size > model.get_input_embeddings().num_embeddings:
        raise InputError("The tokenizer has more tokens than the model, so they do not belong together.")
    stated = getattr(model.config, "n_positions", None) if original.model_max_length > 10**9 else None
    limit = length_limit(wanted.max_length, stated, original, model)
    config = generation_config_of(model, limit)
    tokenizer, files = convert_tokenizer(original, EncoderLayout(wanted.folder, max_length=limit))
    examples = scored.rows if scored else ()
    built_in = built_in_texts(model.config, tokenizer)
    own = own_texts(items_in(given), {text for text, _ in examples}, tokenizer)

    options = {"cache": cache_option(model), "generation": config.model_dump(mode="json")}
    setup = TaskSetup(_TASK, tokenizer.text, {**options, "clean_spaces": _cleans_spaces(original)}, examples=examples)
    graphs = graphs_of(model, (max(original.num_special_tokens_to_add(), 1), limit), config.most_new_tokens)
    runner, dealt = torch_runner(graphs, setup, tokenizer), in_turn(built_in)
    batch = dealt.evaluation[:_BATCH_TEXTS]
    with step("Comparing with transformers"), reading("model", wanted.folder):
        check_same_ids(original, tokenizer, own)
        _check_same_texts(original, runner, [*built_in, *AWKWARD])
        _check_same_tokens(model, original, runner, batch, min(_CHECKED_TOKENS, config.most_new_tokens))

    files |= preprocessing_files(EXAMPLE_TEXTS, [generate.encoder_feeds(runner, text) for text in EXAMPLE_TEXTS])
    filling = built_in[len(own) :]
    provenance = _provenance(wanted, {"max_length": limit}, given, scored, len(filling))
    graphs = {name: replace(graph, files=files, provenance=provenance) for name, graph in graphs.items()}
    recipes = recorded_recipes(graphs, setup, runner, in_turn([*own, *filling]), dealt.evaluation if own else ())
    # The search must meet such calls too, or it would choose ranges that the evaluation then fails.
    searched, evaluated = edge_calls(runner, config, dealt.search[:_BATCH_TEXTS]), edge_calls(runner, config, batch)
    for name, recorded in recipes.items():
        search = [*(recorded.search or ()), *searched[name][1:]]  # every set would have the same empty text
        recipes[name] = _with_golden_calls(replace(recorded, search=search), evaluated[name])
    return recipes


def _cleans_spaces(original: Any) -> bool:
    ids = original("a , b .")["input_ids"]
    return bool(original.decode(ids, skip_special_tokens=True) != original.backend_tokenizer.decode(ids))


def _check_same_texts(original: Any, runner: Runner, texts: Sequence[str]) -> None:
    for ids in original(list(texts))["input_ids"]:
        if generate.text_of(runner, ids) != original.decode(ids, skip_special_tokens=True):
            raise cannot_reproduce(f"the way in which {type(original).__name__} turns tokens into text")


def _check_same_tokens(model: Any, original: Any, runner: Runner, texts: Sequence[str], most: int) -> None:
    """Ours share a padded batch, and transformers takes each alone. One is also searched with beams."""
    trials: list[tuple[Sequence[str], dict[str, Any]]] = [(texts, {}), (texts[:1], {"num_beams": 2})]
    for some, options in trials:
        for text, ours in zip(some, generate.answer(runner, some, max_new_tokens=most, **options), strict=True):
            inputs = original(text, return_tensors="pt", return_token_type_ids=False)
            found = model.generate(**inputs, max_new_tokens=most, return_dict_in_generate=True, **options)
            theirs = found.sequences[0, 1:].tolist()
            if ours["tokens"] != theirs:
                raise ExportError(
                    f"For {text!r:.80}, transformers' generate gives the tokens {theirs} and ortship would give "
                    f"{ours['tokens']}. Look for unusual settings in generation_config.json."
                )


def _with_golden_calls(recorded: Recipe, edges: Sequence[Feeds]) -> Recipe:
    stored = recorded.without_user_text
    return replace(
        recorded,
        evaluation=[*(recorded.evaluation or ())[::_GOLDEN_STRIDE], *edges],
        without_user_text=(lambda: _with_golden_calls(stored(), edges)) if stored else None,
    )


def _provenance(
    wanted: Wanted, facts: dict[str, object], given: UserText | None, scored: Targets | None, built_in: int
) -> Provenance:
    facts = {"task": _TASK, **facts}
    report: dict[str, object] = {"model": facts, "calibration": {"built_in_sentences": built_in}}
    notes = own_code_notes(wanted.folder)
    if given is None:
        notes.append(
            f"No --calibration file was given, so {built_in} built-in, model-written English sentences were used. "
            "Pass inputs like your own for evidence that speaks of them."
        )
    else:
        log.info("Read %(sentences)s sentences from %(file)s.", given.summary)
        report["calibration"] = {**given.summary, "built_in_sentences": built_in}
        if built_in:
            notes.append(
                f"{given.summary['file']} gave too few distinct texts that are not in the --eval file, "
                f"so {built_in} built-in, model-written ones were added."
            )
    if scored:
        log.info("Read %(rows)s rows from %(file)s.", scored.summary)
        report["eval"] = scored.summary
    return wanted.provenance(facts, metric_data=scored.identity if scored else None, notes=notes, report=report)
