"""The recipe of a model that finds a question's answer in a context."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from flows.recipe import Recipe
from flows.tasks.pretrained import library, text_heads
from flows.tasks.pretrained.layout import cannot_reproduce
from flows.tasks.pretrained.text import TextModel
from flows.tasks.pretrained.tokenizer import AWKWARD, check_same_pairs
from flows.tasks.pretrained.user_text import UserText, items_in, read_texts_or_pairs
from flows.tasks.pretrained.wanted import Wanted
from registry.inputs.text.questions import read_questions
from registry.tasks import answer
from registry.tasks.runner import Options
from registry.tasks.tokenizer import Item

_ENOUGH_CONTEXT = 200  # characters; longer samples would only make the export slower


class SpanLogits(text_heads.LogitsModule):
    def logits_in(self, output: Any) -> torch.Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=2)


def recipe(wanted: Wanted) -> Recipe:
    own, scored = read_texts_or_pairs(wanted.calibration, any_two=True), None
    if wanted.evaluation:
        found = read_questions(wanted.evaluation)
        scored = UserText([(row.question, row.context) for row in found.rows], found.summary, found.rows)
    model = text_heads.load(wanted, "AutoModelForQuestionAnswering", pairs_only=True, wrapper=SpanLogits)
    model = replace(model, form=replace(model.form, make_pairs=questions_and_contexts))
    if model.tokenizer.split_words:
        raise cannot_reproduce("answers with a tokenizer that does not say where in the text each token lies")
    added_ids = model.tokenizer.whole(("", "")).ids
    if model.original.padding_side == "left" or len(added_ids) < 2:
        raise cannot_reproduce("answers with a tokenizer that does not put a question first and mark its end")
    cls_id = model.original.cls_token_id
    options = {"added_ids": added_ids, "cls_id": -1 if cls_id is None else cls_id}
    if wanted.max_length:
        options["window"] = wanted.max_length
    check_same_pairs(model.original, model.tokenizer, items_in(own, scored))
    pairs = [*answer.QUESTIONS, ("Who?", "Ann did."), ("", AWKWARD[2]), ("What?", AWKWARD[3]), ("Where?", AWKWARD[5])]
    pairs = [pair for pair in pairs if len(model.tokenizer.whole(pair)) <= model.tokenizer.text.max_length]
    expected = [[_searched_in_torch(model, options, pair)] for pair in pairs]
    library.check_same_answers(pairs, expected, [[found] for found in answer.predict(model.runner(options), pairs)])
    return text_heads.recipe("answer", model, options, pairs, own, scored)


def questions_and_contexts(texts: Sequence[str]) -> list[Item]:
    """Two pairs for each text. A question repeats the words around a gap, and a short text gets a neighbour."""
    chance, pairs = random.Random(0), list[Item]()
    for text in (*texts, *texts):
        words = text.split() or [""]
        gap = max(chance.choices(range(len(words)), k=3), key=lambda index: len(words[index]))
        asking = "who" if gap and words[gap].istitle() else "what"
        question = [*words[max(gap - 7, 0) : gap], asking, *words[gap + 1 : gap + 5]]
        context = [text]
        if len(text) < _ENOUGH_CONTEXT:
            context.append(chance.choice(texts)[:_ENOUGH_CONTEXT])
        chance.shuffle(context)
        pairs.append((" ".join(question).rstrip(".!?") + "?", " ".join(context)))
    return pairs


def _searched_in_torch(model: TextModel, options: Options, pair: tuple[str, str]) -> dict[str, Any]:
    """transformers has no pipeline for this task, so the reference is its tokenizer, its model and a plain search."""
    inputs = model.original(*pair, return_offsets_mapping=True, return_tensors="pt")
    with torch.no_grad():
        output = model.module.transformer(**{spec.name: inputs[spec.name] for spec in model.signature.inputs})
    in_context = torch.tensor([part == 1 for part in inputs.sequence_ids()])
    counted = in_context | (inputs["input_ids"][0] == options["cls_id"])
    starts = output.start_logits[0].masked_fill(~counted, -torch.inf).softmax(0) * in_context
    ends = output.end_logits[0].masked_fill(~counted, -torch.inf).softmax(0) * in_context
    scores = torch.outer(starts, ends).triu().tril(answer.MOST_ANSWER_TOKENS - 1)
    first, last = divmod(int(scores.argmax()), len(scores))
    start, end = int(inputs["offset_mapping"][0, first, 0]), int(inputs["offset_mapping"][0, last, 1])
    text = pair[1][start:end].lstrip()
    return {"answer": text, "start": end - len(text), "end": end, "score": float(scores.max())}
