"""Text to token ids from a bundle's own files, with neither torch nor transformers."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from registry.bundle.manifest import Text
from registry.errors import BundleError, InputError
from registry.tasks.mecab import word_splitter

if TYPE_CHECKING:
    import tokenizers

TOKENIZER_FILE = "tokenizer/tokenizer.json"
CHECK_FILE = "tokenizer/check.json"  # [text, ids] pairs from the export, replayed whenever the tokenizer is loaded
CONFIG_FILE = "tokenizer/config.json"  # the model's

Item = str | tuple[str, str]  # a text, or a pair of them

# No more of a text is read, unless the length limit is so high that it could need more. The library takes some
# hundreds of bytes for each character, and the process aborts where it cannot have them.
MOST_CHARACTERS = 2**18
_CHARACTERS_AT_ONCE = 2**19
_SHORT = 200  # characters; such a text is encoded with the GIL held, since handing it over would take as long
_CHARACTERS_PER_TOKEN = 16  # a generous first guess at how much of a long text fills the length limit
# Bundles of earlier releases do not say whether padding changes their answers. For these architectures it does not.
_IGNORE_PADDING = re.compile(
    "(distil|modern|nomic_|al)?bert|(xlm-)?roberta|camembert|deberta(-v2)?|electra|mpnet|m?t5|llama|mistral|qwen[23]"
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    text: Text
    split_words: Callable[[str], list[str]] | None = None  # for languages that put no spaces between words

    @property
    def excludes_prompt(self) -> bool:
        """Whether the model leaves a prompt's tokens out of its pooling."""
        return bool(self.text.options.get("exclude_prompt"))

    @property
    def most_characters(self) -> int:
        return max(MOST_CHARACTERS, 4 * _CHARACTERS_PER_TOKEN * self.text.max_length)

    def encode(self, texts: Sequence[str], *, parallel: bool = True) -> list[list[int]]:
        """The ids of each text, with the special tokens, truncated and not padded."""
        return [encoding.ids for encoding in self.tokens(texts, parallel=parallel)]

    def tokens(self, items: Sequence[Item], *, parallel: bool = True, offsets: bool = False) -> Iterator[Any]:
        """The library's `Encoding` of each text or pair, truncated. With `offsets`, those into `part_read(text)`."""
        group: list[Item] = []
        characters = 0
        for item in items:
            parts = (self.part_read(item),) if isinstance(item, str) else self._parts_read(item)
            group.append(parts if len(parts) == 2 else parts[0])
            characters += sum(map(len, parts))
            if characters > _CHARACTERS_AT_ONCE:
                yield from self._encode(group, parallel, offsets)
                group, characters = [], 0
        yield from self._encode(group, parallel, offsets)

    def is_cut(self, item: Item, encoding: Any) -> bool:
        """Whether the item's encoding from `tokens` leaves some of it out."""
        if max(map(len, texts_of(item))) > self.most_characters:
            return True
        if len(encoding) < self.text.max_length:
            return False
        # The library stops reading at the limit, so it may report no overflow for a text that goes on.
        return bool(encoding.overflowing) or len(self.whole(item)) > self.text.max_length

    def whole(self, item: Item) -> Any:
        """The library's `Encoding` of all of a text or pair, with offsets."""
        for text in texts_of(item):
            if len(text) > self.most_characters:
                raise InputError(
                    f"The text that starts {text[:40]!r} has {len(text):,} characters, and the limit is "
                    f"{self.most_characters:,}. Split it, or set truncate to read only what fits the model."
                )
        return self._untruncated._encode([item], parallel=False, offsets=True)[0]

    def part_read(self, text: str, at_least: int = 0) -> str:
        """A part of a long text that fills the length limit, and whose ids stay the same when it is doubled."""
        enough = _CHARACTERS_PER_TOKEN * max(self.text.max_length, 64)
        size = max(enough, at_least)
        if len(text) <= 4 * enough:
            return text
        text = self._end_kept(text, self.most_characters)
        while 4 * size < len(text):
            parts = [self._end_kept(text, length) for length in (size, 2 * size)]
            short, long = (encoding.ids for encoding in self._encode(parts, parallel=False))
            if len(short) == self.text.max_length and short == long:
                return parts[0]
            size *= 4
        return text

    def prompt_length(self, prompt: str) -> int:
        """How many leading tokens of a prompted text belong to the prompt, an opening special token included."""
        if not prompt:
            return 0
        ids = self.encode([prompt])[0]
        last = self.backend.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - (last is not None and last.special)

    @functools.cached_property
    def _untruncated(self) -> Tokenizer:
        """A copy, since threads share the backend and truncation is part of its state."""
        backend = type(self.backend).from_str(self.backend.to_str())
        backend.no_truncation()
        backend.encode_special_tokens = self.backend.encode_special_tokens
        return replace(self, backend=backend)

    def _parts_read(self, pair: tuple[str, str]) -> tuple[str, str]:
        """The longer text stays the longer, since truncation gives that one any odd token."""
        if len(pair[0]) > len(pair[1]):
            second, first = self._parts_read((pair[1], pair[0]))
            return first, second
        first = self.part_read(pair[0])
        return first, self.part_read(pair[1], at_least=2 * len(first))

    def _end_kept(self, text: str, length: int) -> str:
        return text[-length:] if self.text.options.get("truncate_left") else text[:length]

    def _encode(self, items: Sequence[Item], parallel: bool, offsets: bool = False) -> list[Any]:
        if self.text.lower_case:
            items = _each_text(str.lower, items)
        try:
            return self._encodings(items, parallel, offsets)
        except (TypeError, UnicodeError):  # a lone surrogate has no UTF-8 form
            return self._encodings(_each_text(lambda text: _SURROGATE.sub("\ufffd", text), items), parallel, offsets)

    def _encodings(self, items: Sequence[Item], parallel: bool, offsets: bool) -> list[Any]:
        pair_sizes = [len(item[0]) + len(item[1]) for item in items if not isinstance(item, str)]
        if not self.backend.truncation or max(pair_sizes, default=0) <= self.text.max_length:
            return self._call_backend(items, parallel, offsets)
        # The library combines every overflow of a pair's first text with every one of its second, which takes
        # quadratic memory. So each text is truncated alone first.
        texts = [text for item in items for text in texts_of(item)]
        parts = iter(self._call_backend(texts, parallel, offsets, add_special_tokens=False))
        encodings = []
        for item in items:
            first = next(parts)
            second = None if isinstance(item, str) else next(parts)
            if second is not None and _tokens_read(first) > _tokens_read(second):  # the longer gets any odd token
                second.truncate(self.text.max_length - 1, direction=self.backend.truncation["direction"])
            encodings.append(self.backend.post_process(first, second))
        return encodings

    def _call_backend(self, items: Sequence[Item], parallel: bool, offsets: bool, **options: bool) -> list[Any]:
        encode = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        if self.split_words is not None:
            split = _each_text(self.split_words, items)
            return [encode([words], is_pretokenized=True, **options)[0] for words in split]
        if parallel and not _forked and len(items) > 1:
            return list(encode(items, **options))
        encodings = []  # on this thread, since the library's own do not survive a fork
        for item in items:
            if isinstance(item, str) and len(item) <= _SHORT:
                encodings.append(self.backend.encode(item, **options))
            else:
                encodings += encode([item], **options)
        return encodings


def texts_of(item: Item) -> tuple[str, ...]:
    return (item,) if isinstance(item, str) else item


def _tokens_read(encoding: Any) -> int:
    return len(encoding) + sum(map(len, encoding.overflowing))


def _each_text(change: Callable[[str], Any], items: Sequence[Item]) -> list[Any]:
    return [change(item) if isinstance(item, str) else tuple(map(change, item)) for item in items]


def build_tokenizer(definition: str, text: Text) -> Tokenizer:
    import tokenizers  # the environment of a bundle that takes no text need not have it

    if text.tokenizer not in ("tokenizers", "mecab"):
        raise BundleError(f"This release does not know the bundle's tokenizer, {text.tokenizer!r}. Upgrade ortship.")
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise BundleError(
            f"tokenizers {tokenizers.__version__} cannot read {TOKENIZER_FILE} ({error}). Upgrade it, or export again."
        ) from None
    backend.no_padding()
    if backend.post_processor is None:  # this one changes nothing, but `post_process` then sets the token types
        backend.post_processor = tokenizers.processors.TemplateProcessing(single="$A", pair="$A $B:1")
    backend.enable_truncation(text.max_length, direction="left" if text.options.get("truncate_left") else "right")
    backend.encode_special_tokens = bool(text.options.get("split_special_tokens"))
    if text.tokenizer == "tokenizers":
        return Tokenizer(backend, text)
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    return Tokenizer(backend, text, word_splitter(text.options, added))


def packages_for(text: Text) -> list[str]:
    """What a host must have installed to run this tokenizer."""
    return ["tokenizers", "fugashi", str(text.options["dictionary"])] if text.tokenizer == "mecab" else ["tokenizers"]


def load_tokenizer(root: Path, text: Text) -> Tokenizer:
    try:
        definition = (root / TOKENIZER_FILE).read_text(encoding="utf-8")
        pairs = json.loads((root / CHECK_FILE).read_bytes()) if (root / CHECK_FILE).exists() else []
        expected = {str(sample): ids for sample, ids in pairs}
        if "one_row" not in text.options and (root / CONFIG_FILE).exists():
            architecture = dict(json.loads((root / CONFIG_FILE).read_bytes())).get("model_type", "")
            text = text.replace(options={**text.options, "one_row": not _IGNORE_PADDING.fullmatch(architecture)})
    except (OSError, TypeError, ValueError) as error:
        raise BundleError(f"The bundle's tokenizer cannot be read ({error}). Load the model again.") from None
    tokenizer = build_tokenizer(definition, text)
    for (sample, want), got in zip(expected.items(), tokenizer.encode(list(expected), parallel=False), strict=True):
        if got != want:
            library = "MeCab dictionary" if text.tokenizer == "mecab" else "tokenizers package"
            raise BundleError(
                f"This host tokenizes {sample[:60]!r} differently from the export. "
                f"Install the version of the {library} that the export used, or export again."
            )
    return tokenizer
