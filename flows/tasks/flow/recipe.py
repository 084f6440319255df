"""The student as a recipe: batch 1, T dynamic, and every sample the start of a rollout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from flows.inputs.checkpoint import Checkpoint, load_into, narrow
from flows.recipe import Inputs, Provenance, Recipe, TaskSetup
from flows.tasks.flow.conditioning import Utterance, read_utterances, synthetic
from flows.tasks.flow.demo import TRAINING_STEPS, train_demo_student
from flows.tasks.flow.model import MELS, Sizes, Student
from flows.tasks.flow.rollouts import with_rollouts
from flows.tasks.flow.streaming import CHUNK_FRAMES, StreamingStudent
from registry.bundle.manifest import Source
from registry.errors import InputError
from registry.tasks.flow.rollout import Rollout
from registry.tensors import Feeds

MIN_FRAMES, MAX_FRAMES = 4, 3000
_DEMO = Source(kind="demo", name="toy student", step=TRAINING_STEPS)
_TRACED_FRAMES = 72  # the first sample is traced, and runs again for each rewrite
_MOST_CALIBRATED = 16  # of the user's utterances

FrameCounts = tuple[int, int]  # frames in all, and how many of them are padding
_BLOCKS = "transformer_blocks."


def student_recipe(
    checkpoint: Checkpoint | None,
    frames: int = 650,
    steps: int = 4,
    conditioning: Path | None = None,
    streaming: bool = False,
) -> Recipe:
    if not MIN_FRAMES <= frames <= MAX_FRAMES:
        raise InputError(f"frames must be from {MIN_FRAMES} to {MAX_FRAMES}, not {frames}.")
    utterances = read_utterances(conditioning) if conditioning else []
    calibration, search, evaluation = _split(utterances)
    random = np.random.default_rng(0)
    # Short rollouts keep the full-size search cheap; the evaluation covers the typical length and both ends.
    calibration_lengths = [(96, 0), (160, 40), (256, 0), (128, 0), (MIN_FRAMES, 0), (24, 6)]
    calibration_lengths += [(128, 0)] * (min(len(calibration), _MOST_CALIBRATED) - len(calibration_lengths))
    evaluation_lengths = [(frames, 0), (MIN_FRAMES, 0), (frames // 6 + MIN_FRAMES, frames // 24), (37, 9)]
    search_lengths, shortest = [(144, 0), (96, 24), (MIN_FRAMES, 0)], MIN_FRAMES
    if streaming:  # a last chunk can hold one frame, and each load should replay a stream of more than one chunk
        shortest = 1
        evaluation_lengths = [(frames, 0), (shortest, 0), (CHUNK_FRAMES + 7, 0), (2 * CHUNK_FRAMES, 0)]
        search_lengths[-1:] = [(shortest, 0)] * 8  # the error of one frame varies the most
    evaluation_lengths.append((MAX_FRAMES, 100))
    student, source = load_student(checkpoint) if checkpoint else (train_demo_student(), _DEMO)
    recipe = Recipe(
        module=student,
        samples=[*_starts(np.random.default_rng(1), [], [(_TRACED_FRAMES, 0)]), *_starts(random, [], [(frames, 0)])],
        axes={name: {2: "T"} for name in ("x", "mask", "mu", "cond")},
        ranges={"T": (shortest, frames, MAX_FRAMES)},
        outputs=["v"],
        calibration=_starts(random, calibration, calibration_lengths),
        search=_starts(random, search, search_lengths),
        evaluation=_starts(random, evaluation, evaluation_lengths),
        task=TaskSetup("flow", options=Rollout(steps=steps).model_dump(), adapt=with_rollouts),
        provenance=Provenance(
            source=source,
            notes=_notes(checkpoint, len(utterances)),
            parameters={"frames": frames, "steps": steps, "conditioning": conditioning.name if conditioning else ""},
            built_in_samples=not utterances,
        ),
    )
    harmless = replace(recipe, evaluation=_starts(random, [], evaluation_lengths)) if utterances else recipe
    if streaming:
        recipe, harmless = _streaming(recipe, student), _streaming(harmless, student)
    return replace(recipe, without_user_text=lambda: harmless)


def _streaming(recipe: Recipe, student: Student) -> Recipe:
    """The same recipe for the chunk-causal graph, which has no padding and so no mask."""

    def unmasked(samples: Sequence[Inputs] | None) -> list[Inputs]:
        return [{name: array for name, array in sample.items() if name != "mask"} for sample in samples or ()]

    module = StreamingStudent(student)
    return replace(
        recipe,
        module=module,
        axes={name: {2: "T"} for name in ("x", "mu", "cond")},
        samples=unmasked(recipe.samples),
        calibration=unmasked(recipe.calibration),
        search=unmasked(recipe.search),
        evaluation=unmasked(recipe.evaluation),
        task=replace(recipe.task, options={**recipe.task.options, "chunks": module.chunks.model_dump()}),
        provenance=replace(recipe.provenance, parameters={**recipe.provenance.parameters, "streaming": True}),
    )


def _split(utterances: list[Utterance]) -> tuple[list[Utterance], list[Utterance], list[Utterance]]:
    """For calibration, search and evaluation. Fewer than three are shared, each time with other noise."""
    if len(utterances) < 3:
        return utterances, utterances, utterances
    held = min(max(len(utterances) // 4, 1), 5)
    return utterances[2 * held :], utterances[held : 2 * held], utterances[:held]


def _starts(
    random: np.random.Generator, utterances: Sequence[Utterance], lengths: Sequence[FrameCounts]
) -> list[Feeds]:
    starts: list[Feeds] = []
    for index, (frames, padding) in enumerate(lengths):
        if utterances:
            utterance = utterances[index % len(utterances)].fitted(frames)
        else:
            utterance = synthetic(random, frames, speech_like=index % 2 == 1)
        arrays = {
            "x": random.standard_normal((1, MELS, frames)),
            "mask": (np.arange(frames) < frames - padding)[None, None],
            "mu": utterance.mu[None],
            "t": np.zeros(1),
            "spks": utterance.spks[None],
            "cond": utterance.cond[None],
        }
        starts.append({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()})
    return starts


def _notes(checkpoint: Checkpoint | None, utterances: int) -> list[str]:
    if checkpoint is None:
        return ["No checkpoint was given, so this is a toy student trained on synthetic data. Pass one with --ckpt."]
    if utterances == 0:
        return ["Calibrated and measured on synthetic conditioning. For real speech, pass --conditioning FILE.npz."]
    if utterances < 3:
        return ["The conditioning file has under 3 utterances: calibration and evaluation differ only in their noise."]
    return []


def load_student(checkpoint: Checkpoint) -> tuple[Student, Source]:
    checkpoint = narrow(checkpoint, ["input_embed.proj.weight"])
    with torch.device("meta"):  # drawing random weights, only to overwrite them, would take seconds
        student = Student(_infer_sizes(checkpoint.state, checkpoint.source.name))
    blank = {name: torch.zeros(weight.shape, device="cpu") for name, weight in student.state_dict().items()}
    student.load_state_dict(blank, assign=True)
    return student.eval(), load_into(student, checkpoint).source


def _infer_sizes(state: Mapping[str, torch.Tensor], name: str) -> Sizes:
    def rows(key: str) -> int:
        if key not in state or state[key].ndim == 0 or len(state[key]) == 0:
            found = ", ".join(list(state)[:3])
            raise InputError(
                f"{name} is not a CosyVoice3 DiT checkpoint: {key} is missing (its keys start with {found}). "
                "For another model, use `ortship export-module`."
            )
        return len(state[key])

    dim, dim_head = rows("input_embed.proj.weight"), 2 * rows("rotary_embed.inv_freq")
    inner, ff_dim = rows(f"{_BLOCKS}0.attn.to_q.weight"), rows(f"{_BLOCKS}0.ff.ff.0.0.weight")
    if inner % dim_head or dim % 16:
        raise InputError(
            f"{name} has mismatched sizes: the width {dim} must be a multiple of 16, and the attention width {inner} "
            f"a multiple of the head size {dim_head}. Check that it is a whole CosyVoice3 DiT."
        )
    depth = len({key.split(".")[1] for key in state if key.startswith(_BLOCKS)})
    return Sizes(dim=dim, depth=depth, heads=inner // dim_head, dim_head=dim_head, ff_dim=ff_dim)
