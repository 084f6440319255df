"""`ortship export-model`, and `export-encoder`, which is the same with the task embed."""

import contextlib
import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from flows.cli.export_options import export_options, export_result
from flows.settings import Settings
from registry.cli.command import Result, reports


def _parse_prompts(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    """A JSON object gives several at once, since `mlflow run` takes each parameter only once."""
    prompts: dict[str, str] = {}
    for item in given:
        try:
            if item.startswith("{"):
                prompts.update(json.loads(item))
            else:
                name, text = item.split("=", 1)
                prompts[name] = text
        except ValueError:
            raise click.BadParameter(f'it takes NAME=TEXT, as in query="query: ", not {item!r}.') from None
    return prompts


@click.command("export-model")
@click.option("--model", required=True, metavar="ID_OR_DIR", help="A Hugging Face id, or a model's folder.")
@click.option("--task", metavar="TASK", help="Such as embed, classify or transcribe.  [default: the config's]")
@click.option("--revision", metavar="REF", help="The branch, tag or commit of a hub model.  [default: main]")
@click.option("--name", metavar="NAME", help="The registered model's name.  [default: the model's own]")
@click.option("--max-length", metavar="N", type=click.IntRange(min=1), help="Tokens to keep.  [default: the model's]")
@click.option(
    "--calibration", metavar="PATH", help="Inputs like yours: a file of texts, or a folder of pictures or audio."
)
@click.option("--encoding", metavar="NAME", help="The calibration file's encoding, as in cp932.  [default: detected]")
@click.option("--column", metavar="COLUMNS", help="Its column of text, or two for pairs.  [default: detected]")
@click.option(
    "--eval", "evaluation", metavar="PATH", help="Examples with right answers; gates the drop in the task's metric."
)
@click.option("--eval-encoding", metavar="NAME", help="That file's encoding.  [default: detected]")
@click.option(
    "--eval-columns", metavar="COLUMNS", help="Its text or texts, then its label or score.  [default: detected]"
)
@click.option(
    "--prompt",
    "prompts",
    metavar="NAME=TEXT",
    multiple=True,
    callback=_parse_prompts,
    help="For embed: store a prompt that callers can name. Repeat it, or give a JSON object.",
)
@export_options
@reports
def export_model(model: str, task: str | None, name: str | None, settings: Settings, **options: Any) -> Result:
    """Export a Hugging Face model by name, from its input to its answer."""
    from flows.tasks.table import pretrained

    if (options["encoding"] or options["column"]) and not options["calibration"]:
        raise click.UsageError("--encoding and --column describe the --calibration file, and none was given.")
    if (options["eval_encoding"] or options["eval_columns"]) and not options["evaluation"]:
        raise click.UsageError("--eval-encoding and --eval-columns describe the --eval file, and none was given.")
    with contextlib.ExitStack() as stack:
        if settings.threads:  # a recipe may run the checkpoint for minutes
            from flows.prepare.isolation import torch_threads

            stack.enter_context(torch_threads(settings.threads))
        recipe = pretrained(model, task, **options)

    from flows import pipeline
    from flows.prepare.chain import as_recipes, source_of

    own_name = re.sub(r"[^\w.-]+", "-", source_of(as_recipes(recipe)).name.rpartition("/")[2])
    return export_result(pipeline.run(recipe, name or own_name, settings))


assert export_model.callback is not None
export_encoder = click.Command(
    "export-encoder",
    params=[option for option in export_model.params if option.name != "task"],
    callback=partial(export_model.callback, task="embed", keep_head=True),
    help="Export a sentence encoder, as export-model --task embed does. A model with a trained head is refused.",
)
