"""`ortship export-module`."""

from __future__ import annotations

import atexit
import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from flows.cli.checkpoint_options import Checkpoints, checkpoint_options, export_each, import_build_side
from flows.cli.export_options import export_options
from flows.settings import Settings
from registry.cli.command import Result, reports
from registry.errors import InputError

if TYPE_CHECKING:
    from flows.inputs.checkpoint import Checkpoint
    from flows.recipe import Recipe, Recipes


@click.command("export-module")
@click.option("--recipe", "reference", metavar="FILE.py:FUNCTION", help="A function that returns a flows.Recipe.")
@click.option("--onnx", metavar="FILE.onnx", help="An ONNX file to take in place of a recipe. Needs --inputs.")
@click.option("--inputs", metavar="FILE.npz", multiple=True, help="Samples for --onnx, by input name. Repeatable.")
@click.option(
    "--file",
    "shipped",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="A file to ship in the bundle under its own name, such as a config. Repeatable.",
)
@checkpoint_options
@click.option("--name", help="The registered model.  [default: the file's name]")
@export_options
@reports
def export_module(
    reference: str | None,
    onnx: str | None,
    inputs: Sequence[str],
    shipped: Sequence[Path],
    checkpoints: Checkpoints,
    name: str | None,
    settings: Settings,
) -> Result:
    """Export any PyTorch module, or an ONNX file that you have, and register it.

    \b
    A recipe is a function in a Python file:
        def recipe():
            return flows.Recipe(module=net, samples=[{"x": tensor}, ...])

    It may also return a dict of recipes, which become the graphs of one version.
    """
    files = [file for file in inputs if file]
    if bool(reference) == bool(onnx) or bool(onnx) != bool(files):
        raise click.UsageError("Give --recipe FILE.py:FUNCTION, or --onnx FILE.onnx with --inputs FILE.npz.")
    by_name = {path.name: path for path in shipped}
    if len(by_name) < len(set(shipped)):
        raise InputError("Two files given with --file have the same name. Rename one.")
    import_build_side()
    atexit.unregister(gc.freeze)  # only the last collection flushes a file that the user's code left open
    from flows.inputs.recipe_file import load_recipe, split_reference
    from flows.prepare.chain import as_recipes
    from flows.recipe import Recipe

    recipes = as_recipes(load_recipe(reference) if reference else Recipe(Path(str(onnx)), cast("Any", files)))
    recipes = {graph: _with_files(recipe, by_name) for graph, recipe in recipes.items()}
    if checkpoints.location and any(isinstance(recipe.module, str | Path) for recipe in recipes.values()):
        raise InputError("An ONNX file holds its own weights. Leave out --ckpt.")
    name = name or (split_reference(reference)[0] if reference else Path(str(onnx))).stem
    return export_each(
        checkpoints, lambda checkpoint: _with_weights(recipes, checkpoint), name, settings, list(recipes)
    )


def _with_files(recipe: Recipe, files: Mapping[str, Path]) -> Recipe:
    """They also join the recipe that has none of the user's text, since its files are the ones that are stored."""
    if not files:
        return recipe
    if taken := [name for name in files if name in recipe.files]:
        raise InputError(f"The recipe already ships a file named {taken[0]!r}. Rename the one given with --file.")
    if harmless := recipe.without_user_text:
        recipe = replace(recipe, without_user_text=lambda: _with_files(harmless(), files))
    return replace(recipe, files={**recipe.files, **files})


def _with_weights(recipes: Recipes, checkpoint: Checkpoint | None) -> Recipes:
    """One checkpoint holds every graph's weights, each under the name of its graph."""
    import torch

    from flows.inputs.checkpoint import load_into
    from flows.recipe import lead_of

    if checkpoint is None:
        return recipes
    modules: dict[str, Any] = {name: recipe.module for name, recipe in recipes.items()}
    whole = torch.nn.Module()
    whole._modules = modules  # a ModuleDict refuses names such as "type" and "values"
    source = load_into(whole if len(modules) > 1 else lead_of(modules), checkpoint).source
    return {name: recipe.with_source(source) for name, recipe in recipes.items()}
