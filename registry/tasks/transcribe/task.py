"""The task `transcribe`: audio in, text out, as from transformers' automatic-speech-recognition pipeline.

Its `task_options` hold the `rate` of the samples, the `family` whose program runs, and that family's settings under
its name. Among those are the `languages` that a caller may name, if any.
"""

import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from registry.bundle.evidence import Tolerance
from registry.bundle.manifest import Manifest
from registry.errors import BundleError, InputError
from registry.inputs.speech import built_in_files, read_transcripts
from registry.tasks.http import Fields, HttpForm, as_list
from registry.tasks.images import files_in, from_base64
from registry.tasks.limits import FP32_REL_L2, FULL, HALF, REDUCED
from registry.tasks.preprocessing import ITEMS_FILE
from registry.tasks.runner import Runner
from registry.tasks.task import Preprocessing, Pyfunc, Task, Workload
from registry.tasks.texts import listed
from registry.tasks.transcribe import words
from registry.tasks.transcribe.audio import Recording, as_floats, is_one_recording, lasts_over, read_audio
from registry.tasks.transcribe.transcript import Transcript, for_caller
from registry.tensors import Array, Feeds

# Each module has `transcribe(runner, samples, language=, timestamps=)` and `features(runner, samples)`.
FAMILIES = {"ctc": "registry.tasks.transcribe.ctc", "whisper": "registry.tasks.transcribe.whisper"}

FEATURES_DIFFER_BY = 1e-3  # between builds of NumPy
_LONG_SECONDS = 60
_FEWEST_WORDS = 30  # on noise or silence, any two models agree
_LOWER = Tolerance(words_compared=_FEWEST_WORDS, metric_drop=0.5)
_LIMITS = {
    FULL: Tolerance(rel_l2_worst=FP32_REL_L2, words_changed=0.002, words_changed_worst=0.1),
    HALF: _LOWER.replace(rel_l2_worst=0.05, token_agreement=0.99, words_changed=0.01, words_changed_worst=0.2),
    REDUCED: _LOWER.replace(rel_l2_worst=0.35, token_agreement=0.97, words_changed=0.04, words_changed_worst=0.3),
}


class Listening(Fields):
    language: str | None = Field(None, min_length=1, max_length=40)
    timestamps: bool = False


def predict(runner: Runner, audio: Any, *, language: str | None = None, timestamps: bool = False) -> Any:
    """For each recording `{"text"}`, with `chunks` for timestamps. A bare recording gets a bare answer."""
    if is_one_recording(audio):
        return predict(runner, [audio], language=language, timestamps=timestamps)[0]
    if not isinstance(language, str | None):
        raise InputError(f'language takes a code such as "en", not {language!r:.40}.')
    if not isinstance(timestamps, bool):
        raise InputError(f"timestamps must be True or False, not {timestamps!r:.40}.")
    transcripts = answer(runner, _numbered(listed(audio, "recordings")), language=language, timestamps=timestamps)
    return [for_caller(transcript, timestamps) for transcript in transcripts]


def answer(
    runner: Runner, items: Sequence[Recording | Array], *, language: str | None = None, timestamps: bool = False
) -> list[Transcript]:
    """An array holds samples at the model's rate. A recording is decoded when its turn comes, to spare memory."""
    program = _family(runner).transcribe
    return [program(runner, _samples(runner, item), language=language, timestamps=timestamps) for item in items]


def metric(runner: Runner, examples: Sequence[tuple[Path, str]]) -> dict[str, float]:
    transcripts = answer(runner, [Recording(path, "An example") for path, _ in examples])
    errors = words.word_error_rate([text for _, text in examples], [found["text"] for found in transcripts])
    return {"word_accuracy": 100 * (1 - errors)}


def _family(runner: Runner) -> Any:
    name = runner.options.get("family")
    if name not in FAMILIES:
        raise BundleError(f"This release does not know the family of speech models {name!r:.80}. Upgrade ortship.")
    return importlib.import_module(FAMILIES[name])


def _samples(runner: Runner, item: Recording | Array) -> Array:
    return as_floats(item) if isinstance(item, np.ndarray) else read_audio(item, runner.options["rate"])


def _numbered(sources: Sequence[Any]) -> list[Recording]:
    return [Recording(source, f"Audio {index}") for index, source in enumerate(sources)]


def _read(runner: Runner, inputs: Any) -> list[Recording]:
    """As bytes, a file cannot be taken for a path."""
    return _numbered([from_base64(text, index, "Audio") for index, text in enumerate(as_list(inputs))])


def _features(runner: Runner, item: str) -> Feeds:
    [recording] = _read(runner, item)
    feeds: Feeds = _family(runner).features(runner, _samples(runner, recording))
    return feeds


def _languages(manifest: Manifest) -> set[str]:
    options = manifest.task_options
    return set(options.get(options.get("family", ""), {}).get("languages", ()))


def _lost_languages(old: Manifest, new: Manifest) -> list[str]:
    lost = sorted(_languages(old) - _languages(new))
    if not lost:
        return []
    return [f"callers can no longer name {len(lost)} of the languages, such as {', '.join(lost[:5])}"]


def _workload(manifests: Sequence[Manifest]) -> Workload:
    """Two versions share files, and not samples, whose rate may differ."""
    return Workload("4 built-in sentences", _numbered([path.read_bytes() for path in built_in_files()[3:7]]))


def _schemas(manifest: Manifest) -> tuple[Any, Any]:
    from mlflow.types import ColSpec, Schema

    return Schema([ColSpec("binary", "audio")]), Schema([ColSpec("string", "text")])


def _example(root: Path, manifest: Manifest) -> Any:
    return [{"audio": json.loads((root / ITEMS_FILE).read_bytes())[0]}]


def _predict_for_mlflow(runner: Runner, table: Any) -> Any:
    import pandas

    return pandas.DataFrame(predict(runner, files_in(table["audio"], "Audio")), columns=["text"])


PREPROCESSING = Preprocessing(_features, FEATURES_DIFFER_BY)

TASK = Task(
    predict=predict,
    answer=answer,
    compare=words.compare,
    figures=words.FIGURES,
    limits=lambda options: _LIMITS,
    http=HttpForm(
        "a list of audio files in base64",
        read=_read,
        write=lambda answers, options: [for_caller(transcript, options.timestamps) for transcript in answers],
        options=Listening,
        spreads=True,
        is_long=lambda recording: lasts_over(recording.source, _LONG_SECONDS),
        protocols=("transcriptions",),
    ),
    takes="audio",
    quicker=lambda options: {"short_window": True} if options["family"] == "whisper" else {},
    likeness="token_agreement",
    read_examples=lambda file, runner, reference: read_transcripts(file).examples,
    metric=metric,
    conflicts=_lost_languages,
    workload=_workload,
    preprocessing=PREPROCESSING,
    pyfunc=Pyfunc(_schemas, _example, _predict_for_mlflow, packages=("av", "rapidfuzz")),
)
