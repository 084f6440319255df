"""The audio that an export of a speech model calibrates, searches and evaluates on."""

import io
import itertools
import wave
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from flows.prepare.recorder import ItemSets
from flows.progress import log
from flows.recipe import Provenance
from flows.tasks.pretrained.loading import own_code_notes, reading
from flows.tasks.pretrained.wanted import Wanted
from registry.bundle.files import sha256_of
from registry.errors import InputError
from registry.inputs.speech import built_in_files, find_audio, read_transcripts
from registry.tasks.images import to_base64
from registry.tasks.preprocessing import preprocessing_files
from registry.tasks.runner import Runner
from registry.tasks.transcribe.audio import Recording, read_audio
from registry.tasks.transcribe.task import PREPROCESSING
from registry.tensors import Array

TASK = "transcribe"
_MOST_PIECES = 48
_PIECE_SECONDS = 20  # a longer file is cut into pieces
_TURNS = (2, 1, 2, 0, 2, 1, 2)  # the set that gets each piece. The evaluation needs the most
_SHORT_CLIPS = (2, 1)  # to calibrate and to search on
# For each set, clips are joined to so many seconds. Some damage shows only late in a window of 30 s, or past its end.
_LONG_SECONDS = ((21,), (21, 21), (31, 21))
_STAND_INS = 4
_FULL_SCALE = 2**15


@dataclass(frozen=True)
class Speech:
    """Clips and sentences are int16 samples at `rate`."""

    rate: int
    clips: ItemSets
    stand_ins: Sequence[Array]  # built-in clips, where the others are the user's
    sentences: Sequence[Array]  # built-in
    examples: Sequence[tuple[Path, str]]  # for the task's metric
    metric_data: str | None
    notes: Sequence[str]
    report: Mapping[str, object]

    def provenance(self, wanted: Wanted, facts: Mapping[str, object], notes: Sequence[str] = ()) -> Provenance:
        """`facts` describe the model, in the run's parameters and the export's JSON."""
        facts = {"task": TASK, **facts}
        return Provenance(
            source=wanted.source,
            metric_data=self.metric_data,
            notes=[*self.notes, *notes, *own_code_notes(wanted.folder)],
            parameters={"model": wanted.source.name, "revision": wanted.source.revision or "", **facts},
            report={"model": facts, **self.report},
        )

    def replayed_files(self, runner: Runner) -> dict[str, bytes]:
        """The golden sample of the preprocessing. It is a WAV file, since builds of a lossy decoder differ."""
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, self.rate, 0, "NONE", ""))
            writer.writeframes(self.sentences[0].tobytes())
        item = to_base64(file.getvalue())
        return preprocessing_files([item], [PREPROCESSING.feeds(runner, item)])


def load_extractor(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")):
        raise InputError(f"{folder} has no preprocessor_config.json. Save it there with processor.save_pretrained().")
    with reading("feature extractor", folder):
        return transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)


def read_speech(wanted: Wanted, rate: int, short_clips: int) -> Speech:
    """The evaluation gets up to so many `short_clips`, beside its long ones."""
    notes, report = [], {}
    scored = read_transcripts(wanted.evaluation) if wanted.evaluation else None
    if scored:
        log.info("Read %(rows)s transcripts from %(file)s.", scored.summary)
        report["eval"] = scored.summary
        for path, _ in scored.examples:  # a bad file is refused before the long work
            read_audio(Recording(path, "An example"), rate)
    sentences = _pieces_of(built_in_files(), rate)
    clips, _ = _clips(sentences, sentences, rate, short_clips)
    stand_ins: Sequence[Array] = ()
    if wanted.calibration:
        files, count = find_audio(wanted.calibration, _MOST_PIECES)
        files = [path for path in files if not scored or sha256_of(path) not in scored.digests]
        if not files:
            raise InputError("All of the --calibration audio is in the --eval list too. Give other files, or none.")
        pieces = _pieces_of(files, rate)
        seconds = round(sum(map(len, pieces)) / rate)
        log.info("Read %s s of audio from %s of %s files.", seconds, len(files), count)
        report["calibration"] = {"files": count, "sampled": len(files), "seconds": seconds}
        stand_ins = clips.evaluation[:_STAND_INS]
        clips, borrowed = _clips(pieces, sentences, rate, short_clips)
        if borrowed:
            notes.append(
                f"The --calibration audio lasts only {seconds} s, so built-in English speech filled up the clips. "
                "Seven minutes in 40 files would need none."
            )
    else:
        notes.append(
            "No --calibration audio was given, so synthesized English sentences were used. They say little about int8 "
            "on other languages or on noisy rooms. Pass audio like your own."
        )
    examples, identity = (scored.examples, scored.identity) if scored else ((), None)
    return Speech(rate, clips, stand_ins, sentences, examples, identity, notes, report)


def _pieces_of(files: Sequence[Path], rate: int) -> list[Array]:
    """Each short file whole, and of a long one its share of even pieces."""
    pieces = []
    for path in files:
        samples = read_audio(Recording(path, "A calibration file"), rate)
        parts = np.array_split(samples, -(-len(samples) // (_PIECE_SECONDS * rate)))
        kept = min(len(parts), _MOST_PIECES // len(files))
        for index in np.linspace(0, len(parts) - 1, kept).round().astype(int):
            scaled = (parts[index] * _FULL_SCALE).round()
            pieces.append(scaled.clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16))
    return pieces


def _clips(pieces: Sequence[Array], spare: Sequence[Array], rate: int, short_clips: int) -> tuple[ItemSets, bool]:
    """Short and long clips for sets that share no audio, and whether `spare` pieces had to fill them up."""
    sets, borrowed = [], False
    for number, count in enumerate((*_SHORT_CLIPS, short_clips)):
        filling = _share(spare, number) * 2
        unused = [*_share(pieces, number), *filling]
        short, unused = unused[:count], unused[count:]
        long = []
        for seconds in _LONG_SECONDS[number]:
            joined = unused.pop(0)
            while len(joined) < seconds * rate:
                joined = np.concatenate([joined, unused.pop(0)])
            long.append(joined[: (seconds + 8) * rate])
        borrowed |= len(unused) < len(filling)
        # A set's first clip is the one that stays whole as a sample, and the evaluation's must fill a window.
        sets.append([*long, *short] if number == len(_SHORT_CLIPS) else [*short, *long])
    return ItemSets(*sets), borrowed


def _share(pieces: Sequence[Array], number: int) -> list[Array]:
    return [piece for piece, turn in zip(pieces, itertools.cycle(_TURNS)) if turn == number]
