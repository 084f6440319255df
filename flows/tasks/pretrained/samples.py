"""Texts or pairs to disjoint calibration, search and evaluation batches."""

import itertools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from registry.bundle.signature import Signature
from registry.errors import InputError
from registry.tasks.batching import TOKEN_BUDGET, pad, plan_batches
from registry.tasks.embed import choose_prompt, mark_prompt
from registry.tasks.tokenizer import Item, Tokenizer, texts_of
from registry.tensors import Feeds

ENOUGH = 100  # rows in a set, for its mean to mean something
_HELD_OUT = 200  # the most sentences for the search, and for the evaluation; the rest calibrate
_MOST_TOKENS = 100_000  # of the user's text, so that a file of long documents does not take hours
_LARGEST_BATCH_LENGTH = 48
_SINGLE_CHARACTERS = (".a1", "?I-", "!x")  # for each set; int8 strays most on texts that are nearly empty


@dataclass(frozen=True)
class EncodedText:
    item: Item
    ids: tuple[int, ...]
    types: tuple[int, ...]
    unpooled: int = 0  # leading tokens of a prompt that the pooling leaves out
    kind: str = ""  # of a built-in text, where each kind is judged on its own

    @property
    def text(self) -> str:
        return " | ".join(texts_of(self.item))


@dataclass(frozen=True)
class InputForm:
    """What a model is sent."""

    max_batch: int
    pairs: bool = False  # the samples are pairs, made of single texts where need be
    pairs_only: bool = False  # it is never sent a single text
    make_pairs: Callable[[Sequence[str]], list[Item]] | None = None  # in place of `queries_and_documents`


Batch = Sequence[EncodedText]
Element = TypeVar("Element")


@dataclass(frozen=True)
class Batches:
    typical: Batch
    calibration: Sequence[Batch]
    search: Sequence[Batch]
    evaluation: Sequence[Batch]
    own: int  # distinct sentences of the user's among them
    built_in: int


def make_batches(
    tokenizer: Tokenizer,
    form: InputForm,
    own: Sequence[Item],
    built_in: Mapping[str, Sequence[str]],
    reserved: Sequence[Item],
) -> Batches:
    """Split the user's items, and fill a set that has too few from `built_in`. No `reserved` item is used.

    With no items of the user's, the sets share all of `built_in` and keep its kinds. Items with the same ids are the
    same sample, and land in one set only.
    """
    [empty] = _rows(tokenizer, [("", "") if form.pairs_only else ""])
    seen = {(), empty.ids, *(row.ids for row in _rows(tokenizer, reserved))}
    mine = _unseen(_rows(tokenizer, _shuffled(own)), seen)
    totals = itertools.accumulate(map(_length, mine))
    mine = [row for row, total in zip(mine, totals, strict=True) if total <= _MOST_TOKENS]
    held = min(len(mine) // 3, _HELD_OUT)
    sets = [mine[2 * held :], mine[:held], mine[held : 2 * held]]
    if not mine:
        sets = _dealt(tokenizer, built_in, seen)
    elif held < ENOUGH:
        for rows, spare in zip(sets, _dealt(tokenizer, built_in, seen), strict=True):
            rows += [replace(row, kind="") for row in spare[: max(ENOUGH - len(rows), 0)]]
    built_in_used = sum(map(len, sets)) - len(mine)
    if form.pairs:
        sets = [_paired(tokenizer, form, rows, seen) for rows in sets]
    if not all(sets):
        raise InputError(
            "Almost every sentence gives the same tokens, so nothing can be measured. "
            "Raise max_length (--max-length), or give calibration text in the model's language."
        )
    calibration, search, evaluation = (
        _by_length(tokenizer, rows, form) + _unusual(tokenizer, rows, form, characters, seen)
        for rows, characters in zip(sets, _SINGLE_CHARACTERS, strict=True)
    )
    evaluation += _range_ends(tokenizer, sets[2], form, empty)
    return Batches(
        _typical(_alike(tokenizer, sets[0])[0], form), calibration, search, evaluation, len(mine), built_in_used
    )


def kind_of(batch: Batch) -> str:
    return batch[0].kind


def queries_and_documents(texts: Sequence[str]) -> list[Item]:
    """Two pairs for each text, which match from wholly to not at all, so that they span a reranker's scores."""
    chance, pairs = random.Random(0), list[Item]()
    for text in (*texts, *texts):
        words, others = text.split(), chance.choices(texts, k=3)
        share = chance.random()
        query = [word for word in words if chance.random() < share][:8] + others[0].split()[: chance.randrange(4)]
        document = [text, *others[1 : chance.randrange(1, 4)]]
        chance.shuffle(document)
        pairs.append((" ".join(query or words[:3]), " ".join(document)))
    return pairs


def to_feeds(batch: Batch, signature: Signature, tokenizer: Tokenizer) -> Feeds:
    feeds = pad([row.ids for row in batch], signature, tokenizer.text, [row.types for row in batch])
    return mark_prompt(feeds, np.array([[row.unpooled] for row in batch])) if tokenizer.excludes_prompt else feeds


def _dealt(
    tokenizer: Tokenizer, by_kind: Mapping[str, Sequence[str]], seen: set[tuple[int, ...]]
) -> list[list[EncodedText]]:
    """Three sets, each with a third of every kind."""
    sets: list[list[EncodedText]] = [[], [], []]
    for kind, texts in by_kind.items():
        for index, row in enumerate(_unseen(_rows(tokenizer, _shuffled(texts)), seen)):
            sets[index % 3].append(replace(row, kind=kind))
    return list(map(_shuffled, sets))


def _by_kind(rows: Sequence[EncodedText]) -> dict[str, list[EncodedText]]:
    by_kind: dict[str, list[EncodedText]] = {}
    for row in rows:
        by_kind.setdefault(row.kind, []).append(row)
    return by_kind


def _paired(
    tokenizer: Tokenizer, form: InputForm, rows: Sequence[EncodedText], seen: set[tuple[int, ...]]
) -> list[EncodedText]:
    """The set's own pairs, and those made of its single texts of one kind."""
    pairs = [row for row in rows if not isinstance(row.item, str)]
    for kind, of_kind in _by_kind(rows).items():
        texts = [row.item for row in of_kind if isinstance(row.item, str)][:_HELD_OUT]
        made = (form.make_pairs or queries_and_documents)(texts)
        if kind:  # The built-in texts are many, so one pair for each is enough.
            made = made[: len(texts)]
        pairs += [replace(row, kind=kind) for row in _unseen(_rows(tokenizer, made), seen)]
    return pairs


def _shuffled(items: Sequence[Element]) -> list[Element]:
    return random.Random(0).sample(list(items), len(items))


def _rows(tokenizer: Tokenizer, items: Sequence[Item]) -> list[EncodedText]:
    """Each text takes one of the model's prompts, so that all of them are calibrated and measured."""
    prompts = list(dict.fromkeys([choose_prompt(tokenizer.text), *tokenizer.text.prompts.values()]))
    lengths = [tokenizer.prompt_length(prompt) for prompt in prompts]
    turns = [sum(map(ord, "".join(item))) % len(prompts) for item in items]  # Equal texts take equal prompts.
    prompted = items
    if any(prompts):  # Only an encoder has any, and it takes no pairs.
        prompted = [f"{prompts[turn]}{text}" for turn, text in zip(turns, items, strict=True)]
    return [
        EncodedText(item, tuple(found.ids), tuple(found.type_ids), lengths[turn])
        for item, found, turn in zip(items, tokenizer.tokens(prompted), turns, strict=True)
    ]


def _unseen(rows: Iterable[EncodedText], seen: set[tuple[int, ...]]) -> list[EncodedText]:
    fresh = []
    for row in rows:
        if row.ids not in seen:
            seen.add(row.ids)
            fresh.append(row)
    return fresh


def _length(row: EncodedText) -> int:
    return len(row.ids)


def _alike(tokenizer: Tokenizer, rows: Sequence[EncodedText]) -> list[list[EncodedText]]:
    """Groups of rows that may share a batch, the largest first. BART needs as many end tokens in every row."""
    added = set(tokenizer.encode([""])[0])
    groups: dict[tuple[bool, int], list[EncodedText]] = {}
    for row in rows:
        layout = isinstance(row.item, str), sum(token in added for token in row.ids)
        groups.setdefault(layout, []).append(row)
    return sorted(groups.values(), key=len, reverse=True)


def _by_length(tokenizer: Tokenizer, rows: Sequence[EncodedText], form: InputForm) -> list[Batch]:
    """Batches like those that are served: rows of one kind and of similar length, with a little padding."""
    batches: list[Batch] = []
    for of_kind in _by_kind(rows).values():
        for group in _alike(tokenizer, of_kind):
            for planned in plan_batches([len(row.ids) for row in group], form.max_batch):
                batches.append([group[index] for index in planned])
    return _shuffled(batches)  # so that the first few are a fair sample


def _typical(rows: Sequence[EncodedText], form: InputForm) -> Batch:
    ordered = sorted(rows, key=_length)
    upto_median = ordered[: len(ordered) // 2 + 1]
    return upto_median[-min(max(TOKEN_BUDGET // len(upto_median[-1].ids), 2), 32, form.max_batch) :]


def _unusual(
    tokenizer: Tokenizer, rows: Sequence[EncodedText], form: InputForm, characters: str, seen: set[tuple[int, ...]]
) -> list[Batch]:
    """What a file of sentences lacks and users send: single characters and words, and a text at the length limit."""
    texts = [*characters, *(max(row.text.split() or [""], key=len)[:12] for row in rows[:4])]
    items: Sequence[Item] = list(itertools.pairwise(texts)) if form.pairs_only else texts
    shortest = _unseen(_rows(tokenizer, items), seen)
    longest = _unseen([_at_limit(tokenizer, rows)], seen)
    return [*_alike(tokenizer, shortest), *_alike(tokenizer, longest)]


def _at_limit(tokenizer: Tokenizer, rows: Sequence[EncodedText]) -> EncodedText:
    first = rows[0].item
    for doubling in range(tokenizer.text.max_length.bit_length() + 1):
        items = (row.item for row in itertools.islice(itertools.cycle(rows), 2**doubling))
        text = " ".join(texts_of(item)[-1] for item in items)
        [row] = _rows(tokenizer, [text if isinstance(first, str) else (first[0], text)])
        if len(row.ids) == tokenizer.text.max_length:
            break
    return row


def _range_ends(tokenizer: Tokenizer, rows: Sequence[EncodedText], form: InputForm, empty: EncodedText) -> list[Batch]:
    """The shortest text alone, one sentence alone, the heaviest padding, and the largest batch."""
    rows = [replace(row, kind="") for row in _alike(tokenizer, rows)[0]]
    ordered = sorted(rows, key=_length)
    usual = ordered[: len(ordered) * 3 // 5 + 1]  # longer rows would make the largest batch slow, and mostly padding
    cut = _alike(tokenizer, [_cut(tokenizer, row) for row in _shuffled(usual)[: form.max_batch]])[0]
    largest = list(itertools.islice(itertools.cycle(cut), form.max_batch))
    shortest = empty if empty.ids else EncodedText(ordered[0].item, ordered[0].ids[:1], ordered[0].types[:1])
    padded = _alike(tokenizer, [ordered[0], _at_limit(tokenizer, rows[::-1])])
    return [[shortest], [ordered[len(ordered) // 2]], *padded, largest]


def _cut(tokenizer: Tokenizer, row: EncodedText) -> EncodedText:
    """A short form of a row. The text is cut and not the ids, so that a pair keeps its separators."""
    while len(row.ids) > _LARGEST_BATCH_LENGTH and len("".join(row.item)) > 2:
        item = _shorter(row.item) if isinstance(row.item, str) else (_shorter(row.item[0]), _shorter(row.item[1]))
        [row] = _rows(tokenizer, [item])
    return row


def _shorter(text: str) -> str:
    return text[: max(len(text) * 4 // 5, 1)]
