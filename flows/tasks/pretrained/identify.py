"""Decide a model's task from its small files, and refuse a model that would be taken for something else."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import transformers

from flows.progress import log
from flows.tasks.pretrained.heads import GENERATORS, task_of_head
from flows.tasks.pretrained.image_processor import geometry_of
from flows.tasks.pretrained.layout import architecture_of, read_layout
from flows.tasks.pretrained.loading import LANGUAGE_MODELS, load_config, load_image_processor, load_original_tokenizer
from registry.errors import InputError
from registry.tasks.table import TASKS

_RECIPE = "a recipe and `ortship export-module`"
_EMBED = '`ortship export-model --task embed` or flows.pretrained(model, "embed")'
_NOT_TEXT = ("classify-image", "embed-image", "transcribe")
_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel")
_OWN_TOKENIZERS = ("marian", "m2m_100")  # transformers cannot convert their SentencePiece files
_SETFIT_FILES = ("model_head.pkl", "config_setfit.json")


def choose_task(folder: Path, name: str, asked: str | None, drop_head: bool) -> str:
    """The task that was asked for, if the model can do it, or else the one that its files name."""
    own = task_of_head(folder) or _task_of_bare_model(folder)
    task = asked or own or "embed"
    if not drop_head and any((folder / file).exists() for file in _SETFIT_FILES):
        raise InputError(
            f"{name} is a SetFit classifier. Its trained head, model_head.pkl, is a pickle, which ortship never runs. "
            f"Export it whole with {_RECIPE}. For vectors to give to that head yourself, use {_EMBED}."
        )
    has_modules = (folder / "modules.json").exists()
    home = read_layout(folder).transformer if task == "embed" else folder
    config, architecture = load_config(home), architecture_of(home)
    what = f"{name} is a {architecture or config.model_type + ' model'}"
    if task not in _NOT_TEXT and not _takes_text(config):
        way = _whole(own if own in _NOT_TEXT else None)
        why = f"is not a text model, as the task {asked} needs" if asked else "none of ortship's tasks takes"
        raise InputError(f"{what}, which {why}. Export it with {way}.")
    is_causal = architecture.endswith(_CAUSAL_CLASSES) and not config.is_encoder_decoder
    if is_causal and (task == "generate" or not (asked or has_modules)):
        raise InputError(
            f"{what}, a causal language model, and the task generate is for encoder-decoder models. Serve it with an "
            f"engine made for its kind: vLLM, llama.cpp or onnxruntime-genai. For sentence vectors from it, use "
            f"{_EMBED}, and for its bare logits {_RECIPE}."
        )
    if task == "generate" and config.model_type not in GENERATORS:
        raise InputError(
            f"{what}, and the task generate takes only the encoder-decoder families {', '.join(GENERATORS)}. "
            f"Export it with {_whole(own)}."
        )
    if task == "generate" and config.model_type in _OWN_TOKENIZERS and not (folder / "tokenizer.json").exists():
        raise InputError(
            f"{what} with no tokenizer.json, and ortship serves only tokenizers of that form. Export it with "
            f"{_RECIPE}, and tokenize yourself."
        )
    has_text_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if task == "embed" and config.is_encoder_decoder and not has_text_encoder:
        raise InputError(f"{what}, an encoder-decoder model that gives no vectors. Export it with {_whole(own)}.")
    if task == "embed-image":
        if not _pools_pictures(config):
            raise InputError(f"{what}, which gives no one vector for a picture. Export it with {_whole(own)}.")
    elif task != "embed":
        _refuse_other_head(what, architecture, task, own)
    elif not (has_modules or drop_head):
        _refuse_as_encoder(what, architecture, config.is_encoder_decoder, own, asked=bool(asked))
    if not asked:
        if task != "embed":
            log.info("The task is %s, by the model's config.", task)
        elif has_modules:
            log.info("The task is embed, by the model's modules.json.")
        else:
            log.info("The model's config names no head, so the task is embed.")
    return task


def check_preprocessing(folder: Path, task: str) -> None:
    """Refuse a tokenizer or an image processor now that the task's recipe would refuse after loading the weights."""
    takes = TASKS[task].takes
    if takes == "pictures":
        geometry_of(load_image_processor(folder))
    elif takes != "audio":
        load_original_tokenizer(read_layout(folder).transformer if task == "embed" else folder)


def head_would_be_dropped(what: str, task: str | None) -> InputError:
    return InputError(
        f"{what}, which an encoder would drop. Export it whole with {_whole(task)}. "
        f"For vectors without the head, use {_EMBED}."
    )


def _whole(task: str | None) -> str:
    return f"`ortship export-model`, as the task {task}" if task else _RECIPE


def _takes_text(config: transformers.PreTrainedConfig) -> bool:
    if hasattr(config, "vision_config") or hasattr(config, "audio_config"):
        return False
    base = transformers.MODEL_MAPPING.get(type(config), None)
    return getattr(base, "main_input_name", "input_ids") == "input_ids"


def _task_of_bare_model(folder: Path) -> str | None:
    if (folder / "modules.json").exists() or not _is_bare(architecture_of(folder)):
        return None
    return "embed-image" if _pools_pictures(load_config(folder)) else None


def _pools_pictures(config: transformers.PreTrainedConfig) -> bool:
    """Whether the model less any head takes a picture alone, and may give a `pooler_output`."""
    base = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(base, "main_input_name", "") != "pixel_values" or hasattr(config, "num_frames"):
        return False
    forward = inspect.signature(base.forward)
    outputs = typing.get_args(forward.return_annotation) or [forward.return_annotation]
    stated = [output for output in outputs if dataclasses.is_dataclass(output)]
    pools = not stated or any("pooler_output" in output.__dataclass_fields__ for output in stated)
    return pools and "input_ids" not in forward.parameters


def _is_bare(architecture: str) -> bool:
    return not architecture or (architecture.endswith("Model") and not re.search("Head|For[A-Z]", architecture))


def _refuse_other_head(what: str, architecture: str, task: str, own: str | None) -> None:
    """Heads of different tasks can have weights of the same names and shapes, so loading would not tell."""
    if re.search("For[A-Z]", architecture) and task != own and {task, own} != {"classify", "rerank"}:
        raise InputError(f"{what}, which has no trained head for this task, {task}. Export it with {_whole(own)}.")


def _refuse_as_encoder(what: str, architecture: str, is_encoder_decoder: bool, own: str | None, asked: bool) -> None:
    """With no modules.json, a bare encoder passes, and so does a language model if vectors were asked for."""
    is_bare = _is_bare(architecture)
    has_decoder = is_encoder_decoder and not architecture.endswith("EncoderModel")
    if architecture.endswith(LANGUAGE_MODELS) or (is_bare and has_decoder):
        if not asked:
            raise InputError(
                f"{what}, which predicts tokens, and that is no task of ortship's. Export it whole with {_RECIPE}. "
                f"For sentence vectors from it, use {_EMBED}."
            )
    elif not is_bare:
        raise head_would_be_dropped(f"{what} with a trained head", own)
