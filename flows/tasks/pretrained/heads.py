"""What a model's config says about its trained head: the task, the labels and the final activation."""

from pathlib import Path
from typing import Any

from flows.tasks.pretrained.layout import architecture_of, cannot_reproduce
from registry.errors import InputError
from registry.inputs.files import read_json

_TASKS_BY_CLASS = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "answer",
    "ForImageClassification": "classify-image",
    "ForCTC": "transcribe",
    "WhisperForConditionalGeneration": "transcribe",
}
# The encoder-decoder families that the task generate knows, by model_type, and how their classes with a head are named.
GENERATORS = ("t5", "mt5", "umt5", "bart", "mbart", "pegasus", "m2m_100", "marian")
_GENERATING_CLASSES = ("ForConditionalGeneration", "MTModel", "WithLMHeadModel")
_TORCH_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_SENTENCE_TRANSFORMERS = "config_sentence_transformers.json"


def task_of_head(folder: Path) -> str | None:
    """Returns None for a model with no head, or with one that is no task of ours."""
    overall, config = read_json(folder / _SENTENCE_TRANSFORMERS), read_json(folder / "config.json")
    cross_encoder = overall.get("model_type") == "CrossEncoder"
    if (folder / "modules.json").exists() and not cross_encoder:
        return None
    labels = config.get("id2label")
    one_output = len(labels) == 1 if isinstance(labels, dict) else config.get("num_labels") == 1
    if cross_encoder and (one_output or not labels):
        return "rerank"
    if config.get("model_type") in GENERATORS and architecture_of(folder).endswith(_GENERATING_CLASSES):
        return "generate"
    task = next((task for name, task in _TASKS_BY_CLASS.items() if name in architecture_of(folder)), None)
    if task == "classify" and one_output:
        unnamed = not labels or list(labels.values()) == ["LABEL_0"]
        if _stated_activation(folder) or (unnamed and not config.get("problem_type")):
            return "rerank"
    return task


def labels_of(config: Any) -> list[str]:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise InputError(
            f"The model's id2label must name the outputs 0 to {config.num_labels - 1}. Correct config.json."
        )
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def pipeline_activation(config: Any) -> str:
    """The one that transformers' pipelines apply."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def cross_encoder_activation(folder: Path) -> str:
    """The one that sentence-transformers applies. Refuses what else it would do around the model."""
    kinds = [str(entry.get("type")) for entry in read_json(folder / "modules.json", list) if isinstance(entry, dict)]
    settings = read_json(folder / "sentence_bert_config.json")
    if len(kinds) > 1:
        raise cannot_reproduce(f"a cross-encoder of the modules {kinds}")
    if read_json(folder / _SENTENCE_TRANSFORMERS).get("default_prompt_name"):
        raise cannot_reproduce("a cross-encoder with a default prompt")
    if settings.get("do_lower_case") or settings.get("processing_kwargs"):
        raise cannot_reproduce("a cross-encoder with do_lower_case or processing_kwargs")
    path = _stated_activation(folder) or "torch.nn.Sigmoid"
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _TORCH_ACTIVATIONS:
        raise cannot_reproduce(f"the activation {path}")
    return _TORCH_ACTIVATIONS[name]


def _stated_activation(folder: Path) -> str:
    """Each release of sentence-transformers keeps it in another place."""
    config = read_json(folder / "config.json")
    places = (
        read_json(folder / _SENTENCE_TRANSFORMERS).get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    return str(next(filter(None, places), ""))
