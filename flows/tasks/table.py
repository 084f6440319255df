"""`flows.pretrained`: the built-in recipe of each task."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path

from flows.recipe import Recipe, Recipes
from flows.tasks.pretrained.source import locate, with_weights
from flows.tasks.pretrained.wanted import Wanted
from registry.errors import InputError
from registry.inputs.examples import DataFile

# Each takes a Wanted. They are imported when they run, so that a mistake is refused before torch loads.
RECIPES = {
    "embed": "flows.tasks.embed:recipe",
    "rerank": "flows.tasks.rerank:recipe",
    "classify": "flows.tasks.classify:recipe",
    "tag": "flows.tasks.tag:recipe",
    "answer": "flows.tasks.answer:recipe",
    "classify-image": "flows.tasks.classify_image:recipe",
    "embed-image": "flows.tasks.embed_image:recipe",
    "transcribe": "flows.tasks.transcribe:recipe",
    "generate": "flows.tasks.generate:recipe",
}


def pretrained(
    id_or_dir: str | Path,
    task: str | None = None,
    *,
    calibration: str | Path | None = None,
    evaluation: str | Path | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    encoding: str | None = None,
    column: str | None = None,
    eval_encoding: str | None = None,
    eval_columns: str | None = None,
    prompts: Mapping[str, str] | None = None,
    keep_head: bool = False,
) -> Recipe | Recipes:
    """The recipe of a Hugging Face model, with its preprocessing and labels, for `flows.export`.

    task: embed, rerank, classify, tag, answer, classify-image, embed-image, transcribe or generate. By default, the
        config's.
    calibration: a file of texts or pairs like yours, a folder of pictures, or a folder or a list of audio files.
    evaluation: examples with their right answers; a drop in the task's metric on them fails a variant.
    max_length: the tokens to keep. revision: the branch, tag or commit of a hub model.
    encoding, column, eval_encoding, eval_columns: how to read the two files, where that is not to be detected.
    prompts: for embed, the text to put before an input, by the name that callers give as `prompt_name`.
    keep_head: refuse a model whose trained head the task embed would leave out, as `export-encoder` does.
    """
    if task is not None and task not in RECIPES:
        raise InputError(f"There is no task {task!r}. Choose one of: {', '.join(RECIPES)}.")
    for path in (calibration, evaluation):
        if path is not None and not Path(path).expanduser().exists():  # refused before any download
            raise InputError(f"There is no file or folder at {path}. Check the path.")
    _check_prompts({} if prompts is None else prompts)
    folder, source = locate(id_or_dir, revision)

    # These import torch.
    from flows.tasks.pretrained.identify import check_preprocessing, choose_task
    from flows.tasks.pretrained.starter import with_starter_recipe

    drop_head = task == "embed" and not keep_head
    with with_starter_recipe(folder, source):
        task = choose_task(folder, source.name, task, drop_head)
        if prompts and task != "embed":
            raise InputError(f"Prompts are for the task embed, and this model's task is {task}. Leave them out.")
        if source.revision:  # Its weights are still to be downloaded.
            check_preprocessing(folder, task)
        wanted = Wanted(
            folder,
            with_weights(folder, source),
            calibration=DataFile(calibration, encoding, column) if calibration else None,
            evaluation=DataFile(evaluation, eval_encoding, eval_columns) if evaluation else None,
            max_length=max_length,
            prompts=prompts or {},
            drop_head=drop_head,
        )
        recipe: Recipe | Recipes = pkgutil.resolve_name(RECIPES[task])(wanted)
    return recipe


def _check_prompts(prompts: object) -> None:
    if not isinstance(prompts, Mapping):
        raise InputError(f"prompts maps names to texts, as in {{'query': 'query: '}}, and is not {prompts!r:.80}.")
    for name, text in prompts.items():
        if not (isinstance(name, str) and isinstance(text, str) and name and text):
            raise InputError(f"A prompt needs a name and some text, as in query='query: ', not {name!r}={text!r}.")
