"""What a sentence-transformers model's own files say it does, in the layout of any release."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.inputs.files import read_json

POOLING_FLAGS = {  # in the order in which several poolings are concatenated
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_HEADS = ("Dense", "LayerNorm", "Normalize")
_FIRST_MODULES = ("Transformer", "BERT", "RoBERTa", "DistilBERT", "CamemBERT", "ALBERT", "XLMRoBERTa")
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Settings of the Transformer module that are reproduced only at these values.
_ONLY = {
    "transformer_task": "feature-extraction",
    "modality_config": _PLAIN_TEXT,
    "module_output_name": "token_embeddings",
}
_HARMLESS = {"max_seq_length", "do_lower_case", "unpad_inputs", "backend"}


@dataclass(frozen=True)
class Head:
    """A module after the pooling."""

    kind: str
    folder: Path
    config: Mapping[str, Any]


@dataclass(frozen=True)
class EncoderLayout:
    transformer: Path
    stated: bool = False  # False for a plain transformers model, which says nothing about pooling
    pooling: tuple[str, ...] = ("mean",)
    pool_prompt: bool = True
    heads: tuple[Head, ...] = ()
    dimensions: int | None = None  # keep only this many
    max_length: int | None = None
    pad_id: int | None = None  # by default, the tokenizer's
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None


def read_layout(folder: Path) -> EncoderLayout:
    if not (folder / "modules.json").exists():
        if (folder / "1_Pooling").exists():
            raise InputError(f"{folder} has 1_Pooling but no modules.json, so it is an incomplete copy. Copy it again.")
        return EncoderLayout(folder, pooling=("lasttoken",) if _is_causal(folder) else ("mean",))
    try:
        return _stated_layout(folder)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"The sentence-transformers files in {folder} are malformed ({error!r}).") from None


def cannot_reproduce(what: str) -> InputError:
    return InputError(f"ortship cannot reproduce {what}. Wrap the model in a recipe and use `ortship export-module`.")


def architecture_of(folder: Path) -> str:
    """The class that the model was saved from, or nothing."""
    names = read_json(folder / "config.json").get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def is_matryoshka(folder: Path, layout: EncoderLayout) -> bool:
    """Whether the model says that its vectors may be shortened. Most say it only in their card."""
    config, card = read_json(layout.transformer / "config.json"), folder / "README.md"
    if "is_matryoshka" in config:
        return config["is_matryoshka"] is True
    if config.get("matryoshka_dimensions") or layout.dimensions:
        return True
    return card.is_file() and re.search(rb"[Mm]atryoshka|\bMRL\b", card.read_bytes()) is not None


def _is_causal(folder: Path) -> bool:
    """As sentence-transformers decides it. Only the last token of such a model has seen the whole text."""
    both_ways = not read_json(folder / "config.json").get("is_causal", True)
    return architecture_of(folder).endswith("ForCausalLM") and not both_ways


def _stated_layout(folder: Path) -> EncoderLayout:
    overall = read_json(folder / "config_sentence_transformers.json")
    kind = overall.get("model_type", "SentenceTransformer")
    if kind == "CrossEncoder":
        raise InputError(
            "This model is a cross-encoder, whose trained head scores pairs, so it gives no sentence vectors. "
            "Export it with `ortship export-model` or flows.pretrained(), as the task rerank."
        )
    if kind != "SentenceTransformer":
        raise cannot_reproduce(f"a {kind} model")
    modules = [_module(folder, entry) for entry in read_json(folder / "modules.json", list)]
    modules = [module for module in modules if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if len(kinds) < 2 or kinds[0] not in _FIRST_MODULES or kinds[1] != "Pooling" or set(kinds[2:]) - set(_HEADS):
        raise cannot_reproduce(f"the modules {kinds}: it needs Transformer, Pooling, then any of {', '.join(_HEADS)}")
    transformer, pooling, *heads = modules
    for head in heads:
        for key in ("module_input_name", "module_output_name"):
            if head.config.get(key) not in (None, "sentence_embedding"):
                raise cannot_reproduce(f"a {head.kind} module with {key} {head.config[key]!r}")
    settings = _transformer_settings(transformer.folder)
    prompts = {name: prompt or "" for name, prompt in (overall.get("prompts") or {}).items()}
    default = overall.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise InputError(f"The model's default prompt {default!r} is not among its prompts, {sorted(prompts)}.")
    return EncoderLayout(
        transformer=transformer.folder,
        stated=True,
        pooling=_pooling_modes(pooling),
        pool_prompt=bool(pooling.config.get("include_prompt", True)),
        heads=tuple(heads),
        dimensions=int(overall["truncate_dim"]) if overall.get("truncate_dim") else None,
        max_length=int(settings["max_seq_length"]) if settings.get("max_seq_length") else None,
        lower_case=bool(settings.get("do_lower_case")),
        prompts=prompts,
        default_prompt=default,
    )


def _module(folder: Path, entry: Mapping[str, Any]) -> Head:
    package, _, kind = entry["type"].rpartition(".")
    if package.split(".")[0] != "sentence_transformers" or kind not in (*_FIRST_MODULES, "Pooling", "Dropout", *_HEADS):
        raise cannot_reproduce(f"the module {entry['type']}")
    path = Path(entry.get("path") or "")
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"modules.json puts {kind} at {path}, outside the model's folder.")
    config = folder / path / "config.json"
    if kind in ("Pooling", "Dense", "LayerNorm") and not config.is_file():
        raise InputError(f"{config} is missing, so what the {kind} module does is unknown. Copy the model again.")
    return Head(kind, folder / path, read_json(config))


def _transformer_settings(folder: Path) -> dict[str, Any]:
    paths = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    settings: dict[str, Any] = next(filter(None, map(read_json, paths)), {})
    for key, value in settings.items():
        if isinstance(value, dict):
            value = {name: item for name, item in value.items() if name != "trust_remote_code"}
        if value and key not in _HARMLESS and value != _ONLY.get(key):
            raise cannot_reproduce(f"a Transformer module with {key} set to {value!r:.200}")
    return settings


def _pooling_modes(pooling: Head) -> tuple[str, ...]:
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if pooling.config.get(flag)]
    stated = pooling.config.get("pooling_mode") or flagged or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    unknown = [mode for mode in modes if mode not in POOLING_FLAGS.values()]
    if unknown:
        raise cannot_reproduce(f"the pooling mode {unknown[0]!r}")
    return modes
