"""Audio files from a folder or a list, alone or each with its transcript."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.bundle.files import sha256_of
from registry.errors import InputError
from registry.inputs.examples import DataFile, identity_of, sample
from registry.inputs.files import files_under
from registry.inputs.listing import listed_files, rows_with_files
from registry.inputs.text.formats import read_table
from registry.inputs.text.source import EVAL

log = logging.getLogger("ortship")

MAX_SCORED = 200
_SUFFIXES = (
    *(".wav", ".w64", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".aac"),
    *(".webm", ".weba", ".mka", ".mkv", ".aif", ".aiff", ".caf", ".amr", ".au", ".sph"),
)
_AUDIO_NAMES = {"audio", "audio.path", "audiopath", "audiofile", "audiofilepath", "path", "file", "filename", "wav"}
_TEXT_NAMES = {"text", "transcript", "transcription", "sentence", "reference"}


@dataclass(frozen=True)
class Transcripts:
    examples: Sequence[tuple[Path, str]]  # each file with what is said in it
    digests: frozenset[str]
    identity: str  # the same for the same audio and texts
    summary: dict[str, Any]  # what was read, for the export's JSON. It quotes no row


def built_in_files() -> list[Path]:
    """Synthesized sentences; the README beside them says whose voices they are."""
    return sorted((Path(__file__).parent / "built_in_speech").glob("*.ogg"))


def find_audio(given: DataFile, most: int) -> tuple[list[Path], int]:
    """An even sample of the audio in a folder or a list, and how many files there are. One audio file will do too."""
    path = Path(given.path).expanduser()
    if path.is_dir() or is_audio(path.name):
        if given.encoding or given.columns:
            raise InputError(f"An encoding and a column describe a list of files, and {path} is none. Leave them out.")
        return sample(audio_under(path) if path.is_dir() else [path], most)
    return sample(dict.fromkeys(listed_files(given)), most)


def read_transcripts(given: DataFile) -> Transcripts:
    path = Path(given.path).expanduser()
    if path.is_dir() or is_audio(path.name):
        raise InputError(f"--eval takes a list of audio files with transcripts, as JSON Lines, CSV or TSV, not {path}.")
    table = read_table(given, _AUDIO_NAMES | _TEXT_NAMES, EVAL)
    by_suffix = [column for column in table.columns if 2 * sum(map(is_audio, column.values)) > len(table.head)]
    named = table.named(_AUDIO_NAMES)
    files = [column for column in by_suffix if column in named] or by_suffix or named
    texts = table.named(_TEXT_NAMES) or [column for column in table.texts() if column not in files]
    recordings, said = table.choose(audio=files, text=texts)
    rows = ((file, table.text(row, said, may_be_empty=True)) for file, row in rows_with_files(table, recordings))
    examples, count = sample(rows, MAX_SCORED)
    empty = sum(not text for _, text in examples)
    if empty == len(examples):
        raise InputError(f"The transcripts in {path} are all empty. Write down what is said in each file.")
    if empty:
        log.warning("%d of the files in %s have no transcript, and are taken to hold no speech.", empty, path.name)
    hashed = [(sha256_of(audio), text) for audio, text in examples]
    summary = {"file": path.name, "encoding": table.source.encoding, "rows": count, "sampled": len(examples)}
    return Transcripts(examples, frozenset(digest for digest, _ in hashed), identity_of(hashed), summary)


def is_audio(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def audio_under(folder: Path) -> list[Path]:
    files = [file for file in files_under(folder) if is_audio(file.name)]
    if not files:
        raise InputError(f"{folder} holds no audio files. Their names end in {', '.join(_SUFFIXES)}.")
    return files
