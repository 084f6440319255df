"""Find a pretrained model's files, in a folder or on the Hugging Face hub."""

import re
from pathlib import Path

from registry.bundle.files import sha256_of
from registry.bundle.manifest import Source
from registry.errors import InputError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.codes", "README.md", "model_head.pkl"]  # the last: SetFit
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "eval/*"]
_WITHOUT_WEIGHTS = ("_Pooling", "_Normalize", "_Dropout")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def locate(model: str | Path, revision: str | None = None) -> tuple[Path, Source]:
    """The model's folder and what the manifest says about it. Of a hub model, only the small files are there yet."""
    path = Path(model).expanduser()
    if not str(model).strip():
        raise InputError("No model was given. Give a Hugging Face id or a folder.")
    if path.is_dir():
        if revision:
            raise InputError(f"A revision is for a hub id, and {model} is a folder.")
        folder, name = path, path.resolve().name
    elif path.exists():
        raise InputError(f"{model} is a file. Give the folder that holds the model's config.json.")
    elif isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise InputError(f"{model} is not a folder, nor a Hugging Face id such as owner/name.")
    else:
        folder, name = _fetch(model, _SMALL_FILES, revision or None), model
        revision = folder.name
    return folder, Source(kind="pretrained", name=name, revision=revision or None)


def with_weights(folder: Path, source: Source) -> Source:
    """Fetch one copy of a hub model's weights, safetensors where there are any, and add their hash to the source."""
    if source.revision:
        configs = folder.rglob("config.json")
        homes = [config.parent for config in configs if not config.parent.name.endswith(_WITHOUT_WEIGHTS)]
        for pattern in _WEIGHTS:
            if homes:
                _fetch(source.name, [(home.relative_to(folder) / pattern).as_posix() for home in homes], folder.name)
            homes = [home for home in homes if not any(home.glob(pattern))]
    weights = weight_files(folder)
    return source.replace(sha256=sha256_of(weights[0])) if len(weights) == 1 else source


def weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def _fetch(model: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)
        )
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise InputError(
            f"{model} is not a folder, and the Hugging Face hub did not give it{f' at {revision}' if revision else ''} "
            f"({cause[:200]}). Check the name and the connection; a private or gated model needs HF_TOKEN."
        ) from None
