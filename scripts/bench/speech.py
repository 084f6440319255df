"""Whisper from file to text, beside faster-whisper's int8 and transformers, all greedy and in turns. Linux only.

    python -m scripts.bench.speech --eval LIST [--model ID ...] [--calibration PATH] [--quick]

LIST names English audio files of up to 30 seconds, with their transcripts. The export never sees it. Exports and the
peer stay under --work, and later runs reuse them. With --quick, fp32 and transformers are not timed, and their texts
are reused too.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from registry.devices.hardware import cpu_quota, describe_host
from registry.inputs.examples import DataFile
from registry.inputs.speech import read_transcripts
from registry.tasks.transcribe.words import word_error_rate
from scripts.bench.common import NO_TELEMETRY, PROJECT, absolute, export, manifest_in, parser_for, ratios, say, spread

_PEER = ["faster-whisper", "ctranslate2"]
_SLOW = ("transformers", "ortship fp32")
Reply = Mapping[str, Any]  # a line from scripts.bench.listener


def converted(model: str, folder: Path, packages: Path) -> Path:
    """The model in faster-whisper's format. The peer's two packages lie beside this environment's."""
    if not packages.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", packages, *_PEER], check=True)
    if not (folder / "model.bin").exists():
        convert = [sys.executable, "-m", "ctranslate2.converters.transformers", "--model", model, "--force"]
        files = ["--copy_files", "tokenizer.json", "preprocessor_config.json"]
        subprocess.run([*convert, "--output_dir", str(folder), *files], stdout=2, check=True)
    return folder


def listening(kind: str, source: str) -> "subprocess.Popen[str]":
    command = [sys.executable, "-m", "scripts.bench.listener", kind, source, str(cpu_quota())]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process: "subprocess.Popen[str]", files: Sequence[str]) -> Reply:
    assert process.stdin
    assert process.stdout
    print(json.dumps(files), file=process.stdin, flush=True)
    reply: Reply = json.loads(process.stdout.readline())
    return reply


def kept_texts(kind: str, source: str, files: Sequence[str], home: Path) -> list[str]:
    kept = home / f"texts-{kind}.json"
    by_file = json.loads(kept.read_text()) if kept.exists() else {}
    if missing := [file for file in files if file not in by_file]:
        with listening(kind, source) as process:
            by_file.update(zip(missing, ask(process, missing)["texts"], strict=True))
        kept.write_text(json.dumps(by_file))
    return [by_file[file] for file in files]


def race(model: str, arguments: argparse.Namespace) -> None:
    home = arguments.work / model.replace("/", "--")
    calibration = ["--calibration", str(arguments.calibration)] if arguments.calibration else []
    bundle = export(model, ["--variants", "int8", *calibration], home)
    contenders = {
        "ortship": ("ortship", str(bundle)),
        "faster-whisper int8": ("faster-whisper", str(converted(model, home / "peer", arguments.work / "packages"))),
        "ortship fp32": ("ortship", f"{bundle}#onnx"),
        "transformers": ("transformers", model),
    }
    scored = read_transcripts(DataFile(arguments.eval))
    files = [str(path) for path, _ in scored.examples]
    texts = {}
    for name in _SLOW if arguments.quick else ():
        texts[name] = kept_texts(*contenders.pop(name), files, home)
    replies: dict[str, list[Reply]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(listening(*contender)) for name, contender in contenders.items()}
        for process in processes.values():
            ask(process, files[:1])
        for number, share in enumerate(np.array_split(files, arguments.rounds), 1):
            say(f"Round {number} of {arguments.rounds} ...")
            for name, process in processes.items():
                replies[name].append(ask(process, share.tolist()))
    for name, rounds in replies.items():
        texts[name] = [text for reply in rounds for text in reply["texts"]]
    print(f"\n{model}, served as {manifest_in(bundle).preference['cpu'][0]}, on {len(files)} files")
    report(replies, texts, [text for _, text in scored.examples])


def report(replies: Mapping[str, Sequence[Reply]], texts: Mapping[str, Sequence[str]], truths: Sequence[str]) -> None:
    ours = [reply["seconds"] for reply in replies["ortship"]]
    print("| Path | Word errors | Words unlike transformers' | Seconds | ortship's ratio | Peak MB |")
    print("|---|---|---|---|---|---|")
    for name, said in texts.items():
        errors, changed = word_error_rate(truths, said), word_error_rate(texts["transformers"], said)
        speed = " | | "
        if rounds := replies.get(name):
            seconds = [reply["seconds"] for reply in rounds]
            speed = f"{sum(seconds):.1f} | {spread(ratios(seconds, ours), 2)} | {rounds[-1]['megabytes']:.0f}"
        print(f"| {name} | {errors:.2%} | {changed:.2%} | {speed} |")


def main() -> None:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--eval", type=absolute, required=True, metavar="LIST")
    parser.add_argument("--calibration", type=absolute, help="audio for the export; by default, the built-in speech")
    parser.add_argument("--model", nargs="+", default=["openai/whisper-tiny", "openai/whisper-base"])
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--work", type=absolute, default=PROJECT / ".bench" / "speech")
    arguments = parser.parse_args()
    os.environ.update(NO_TELEMETRY, PYTHONPATH=os.pathsep.join([str(PROJECT), str(arguments.work / "packages")]))
    print(f"{describe_host(cpu_quota()).cpu}, {cpu_quota()} threads")
    for model in arguments.model:
        race(model, arguments)


if __name__ == "__main__":
    main()
