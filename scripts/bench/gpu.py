"""The student and the encoders on an NVIDIA GPU, beside torch and sentence-transformers, in interleaved rounds.

    python -m scripts.bench.gpu [--model ID] [--sentences FILE] [--rounds N] [--dry-run]

It exports the full-size student, `--model` and a BERT-base into a temporary folder. Only `--model` has trained
weights. Every path takes host arrays or texts and returns host arrays.
"""

import copy
import itertools
import logging
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

import flows
import registry
from flows.inputs.checkpoint import read_checkpoint
from flows.prepare.on_gpu import torch_gpu, true_fp32
from flows.progress import log
from flows.settings import Settings
from flows.tasks.flow.recipe import student_recipe
from flows.tasks.pretrained.source import locate, with_weights
from registry.bundle.evidence import CPU
from registry.bundle.manifest import MAIN, Manifest
from registry.devices.hardware import describe_host
from registry.devices.providers import CUDA
from registry.evidence.summary import evidence_notes
from registry.inputs.text.sentences import built_in_sentences, read_sentences
from registry.measuring.timer import time_in_rounds
from registry.tensors import Array, Feeds
from scripts.bench.common import parser_for, ratios, spread, student_inputs
from tests.support.building import bundle_of
from tests.support.short_student import short_student
from tests.support.students import FULL, random_state

Call = Callable[[], Array]
Entrants = Mapping[str, Callable[[], Call]]  # by name, what sets each path up; the first is the reference

_WARM_UP_CALLS = 3  # torch.compile records its CUDA graph on the second
_BATCH_SIZES = (32, 128, 512, 2048)
_TEXTS = 10_000


@dataclass(frozen=True)
class Bench:
    folder: Path
    rounds: int
    dry_run: bool

    @property
    def device(self) -> str:
        return "cpu" if self.dry_run else "cuda"


@dataclass(frozen=True)
class Result:
    milliseconds: list[float]
    error: float  # relative L2 from the reference


def export(recipe: flows.Recipe | Mapping[str, flows.Recipe], root: Path) -> Manifest:
    root.mkdir()
    return bundle_of(root, recipe, Settings(variants=["engine-fp16", "fp16"]))


def race(bench: Bench, entrants: Entrants) -> tuple[dict[str, Result], list[str]]:
    """The result of each path that runs, and a line for each that does not."""
    calls, answers, absent = {}, list[Array](), []
    for name, set_up in entrants.items():
        log.info("Setting up %s ...", name)
        try:
            call = set_up()
            for _ in range(_WARM_UP_CALLS):
                answer = call()
        except Exception as error:  # one path's failure should not cost the others their figures
            if not answers:
                raise
            absent.append(f"{name} did not run: {' '.join(str(error).split())[:300]}")
            continue
        calls[name] = call
        answers.append(answer.astype(np.float64))
    turn = 0 if bench.dry_run else 0.5
    times = time_in_rounds(list(calls.values()), least=bench.rounds, most=bench.rounds, seconds=0, turn_seconds=turn)
    errors = [float(np.linalg.norm(answer - answers[0]) / np.linalg.norm(answers[0])) for answer in answers]
    return dict(zip(calls, map(Result, times, errors), strict=True)), absent


def in_half(student: Any) -> Any:
    """The weights in fp16. The angles stay in fp32, as in the variant, since fp16 cannot resolve them."""
    for weight in student.parameters():
        weight.data = weight.data.half()
    student.time_embed.time_mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    student.rotary_embed.register_forward_hook(lambda _, inputs, tables: tuple(table.half() for table in tables))
    return student


def on_torch(bench: Bench, student: Any, start: Feeds, steps: int, half: bool, compiled: bool = False) -> Call:
    """The state stays on the device, in fp32."""
    module, dtype = copy.deepcopy(student).to(bench.device), torch.float16 if half else torch.float32
    if half:
        module = in_half(module)
    if compiled and bench.dry_run:
        module = torch.compile(module, backend="eager")  # on a CPU, the real backend would spend minutes in C++
    elif compiled:
        module = torch.compile(module, mode="reduce-overhead", dynamic=False)

    @torch.inference_mode()
    def solve() -> Array:
        tensors = {name: torch.from_numpy(array).to(bench.device) for name, array in start.items()}
        state, time = tensors.pop("x"), tensors.pop("t")
        constants = {name: tensor.to(dtype) for name, tensor in tensors.items()}
        for step in range(steps):
            velocity = module(x=state.to(dtype), t=time + step / steps, **constants)
            state = state + velocity.float() / steps
        return state.cpu().numpy()

    return solve if half else true_fp32()(solve)


def own_ways(bench: Bench, root: Path, start: Feeds) -> Entrants:
    def sampler(**options: Any) -> Call:
        sample = registry.Sampler(registry.load(root, **options)).sample
        return partial(sample, start["mu"], start["spks"], start["cond"], seed=0)

    by_name = [CPU] if bench.dry_run else [CUDA, CPU]  # a load that names its providers captures no CUDA graph
    return {
        "ortship fp32": partial(sampler, device=bench.device, variant="onnx"),
        "ortship fp16, plain loop": partial(sampler, providers=by_name, variant="fp16"),
        "ortship fp16": partial(sampler, device=bench.device, variant="fp16"),
        "ortship engine-fp16": partial(sampler, variant="engine-fp16"),
    }


def bench_student(bench: Bench) -> None:
    if bench.dry_run:
        recipe = short_student(bench.folder)
    else:
        torch.save({"ema": random_state(FULL)}, bench.folder / "student.pt")
        recipe = student_recipe(read_checkpoint(bench.folder / "student.pt"))
    root = bench.folder / "student"
    manifest = export(recipe, root)
    steps, frames = manifest.task_options["steps"], manifest.signature.axes["T"].opt
    start = student_inputs(frames)
    in_torch = partial(on_torch, bench, recipe.module, start, steps)
    entrants: Entrants = {
        "Eager torch, fp32": partial(in_torch, half=False),
        "Eager torch, fp16": partial(in_torch, half=True),
        **own_ways(bench, root, start),
        "torch.compile, fp16, CUDA graphs": partial(in_torch, half=True, compiled=True),
    }
    results, absent = race(bench, entrants)
    print(f"\n| The student, {steps} steps at T={frames} | ms | Relative L2 |\n|---|---|---|")
    for name, result in results.items():
        print(f"| {name} | {spread(result.milliseconds, 1)} | {result.error:.1e} |")
    print("", describe_fp16(manifest), *absent, *evidence_notes(manifest), sep="\n", flush=True)


def bench_encoder(bench: Bench, title: str, model: Path, texts: Sequence[str]) -> None:
    root = Path(tempfile.mkdtemp(dir=bench.folder), "bundle")
    manifest = export(flows.pretrained(model, "embed"), root)

    def peer(batch_size: int, half: bool = True) -> Call:
        encoder = SentenceTransformer(str(model), device=bench.device)
        encode = (encoder.half() if half else encoder).encode
        return partial(encode, list(texts), batch_size=batch_size, show_progress_bar=False)

    def own(**options: Any) -> Call:
        return partial(registry.Encoder(registry.load(root, **options)).encode, texts)

    peers = {f"sentence-transformers fp16, batches of {size}": partial(peer, size) for size in _BATCH_SIZES}
    entrants = {
        "sentence-transformers fp32, batches of 128": partial(peer, 128, half=False),
        **peers,
        "ortship fp16": partial(own, device=bench.device, variant="fp16"),
        "ortship engine-fp16": partial(own, variant="engine-fp16"),
    }
    results, absent = race(bench, entrants)
    best = min((results[name].milliseconds for name in peers if name in results), key=statistics.median)
    print(f"\n| {title}, {len(texts):,} texts | Sentences/s | To the best fp16 peer | Relative L2 |\n|---|---|---|---|")
    for name, result in results.items():
        rates = [1000 * len(texts) / time for time in result.milliseconds]
        print(f"| {name} | {spread(rates, 0)} | {spread(ratios(best, result.milliseconds), 2)} | {result.error:.1e} |")
    print("", describe_fp16(manifest), *absent, sep="\n", flush=True)


def describe_fp16(manifest: Manifest) -> str:
    variant = manifest.variants["fp16"]
    verdicts = ", ".join(f"{item.status} on {item.provider}" for item in variant.evidence)
    return f"fp16 has {variant.parts[MAIN].settings.get('nodes')} nodes: {verdicts or variant.reason}."


def random_bert(bench: Bench, tokenizer_of: Path) -> Path:
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(tokenizer_of), bench.folder / "bert"
    tiny = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    sizes = tiny | {"max_position_embeddings": 48} if bench.dry_run else {}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main(words: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="one with BERT's tokenizer")
    parser.add_argument("--sentences", type=Path, help="texts to encode; by default the built-in ones, repeated")
    parser.add_argument("--dry-run", action="store_true", help="tiny models on the CPU, whose times mean nothing")
    arguments = parser.parse_args(words)
    if not arguments.dry_run and torch_gpu() is None:
        sys.exit("This needs an NVIDIA GPU that both torch and onnxruntime-gpu see. Run `ortship doctor`.")
    repeated = itertools.islice(itertools.cycle(built_in_sentences().texts), 20 if arguments.dry_run else _TEXTS)
    texts = list(read_sentences(arguments.sentences).texts if arguments.sentences else repeated)
    model, source = locate(arguments.model)
    source = with_weights(model, source)
    host = describe_host(1, cuda_device=None if arguments.dry_run else 0)
    print(f"{host.gpu or 'A dry run'} on {host.cpu}; onnxruntime {host.libraries['onnxruntime']}", end=", ")
    print(f"torch {torch.__version__}. Medians of {arguments.rounds} interleaved rounds, with the lowest and highest.")
    with tempfile.TemporaryDirectory(prefix="ortship-") as folder:
        bench = Bench(Path(folder), arguments.rounds, arguments.dry_run)
        bench_student(bench)
        bench_encoder(bench, source.name, model, texts)
        bench_encoder(bench, "A random BERT", random_bert(bench, model), texts)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    main()
