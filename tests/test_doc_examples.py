"""The examples in the README and the docs run as typed, in the order in which the README lists the pages.

A folder that is named after a hub id stands in for that model, so nothing is downloaded.
"""

import ast
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import numpy as np
import pytest
import torch
import yaml
from click.testing import CliRunner

import registry
from flows.cli import main
from flows.cli.entry_point import from_parameters
from flows.variants.table import VariantSpec
from registry.devices.providers import Provider
from tests.support.encoders import WORDS, write_encoder
from tests.support.heads import write_text_head
from tests.support.needs import require
from tests.support.policies import write_key
from tests.support.stores import free_port
from tests.support.students import random_state

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
LISTED = re.findall(r"^\| \[.+?\]\((docs/[\w-]+\.md)\)", README.read_text(encoding="utf-8"), flags=re.MULTILINE)
PAGES = [README, *(ROOT / path for path in LISTED)]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# These commands are only parsed. They install, need TensorRT, Docker, a browser or a voice, or serve until stopped.
NOT_RUN = re.compile(r"(make|source|docker|mlflow run|ortship (build-engine|serve)) |.* (--browser|voice.onnx) ")
# So are these pages. The first two download large models, whose tasks have tests of their own.
ONLY_PARSED = {"speech.md", "generation.md", "benchmarks.md", "development.md"}
OPTIONS_OF_OTHER_PROGRAMS = {"--env-manager", "--photos", "--unseen-photos", "--seconds", "--batch", "--beams"}


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in fenced if language in languages]


def commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        if words := shlex.split(line.removesuffix("&"), comments=True):
            yield words


def parse(words):
    """Raises unless the command, make's target or MLflow's entry point exists and takes these arguments."""
    if words[0] == "ortship":
        main.commands[words[1]].make_context(words[1], words[2:])
    elif words[0] == "make":
        subprocess.run(["make", "--dry-run", words[1]], cwd=ROOT, check=True, capture_output=True)
    elif words[:2] == ["mlflow", "run"]:
        entry_point = words[words.index("-e") + 1]
        assert entry_point in yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"]
        arguments = [entry_point.replace("_", "-")]
        for name, value in re.findall(r" -P (\w+)=(\S+)", " ".join(words)):
            arguments += [f"--{name}", value]
        parse(["ortship", *from_parameters(main, arguments)])


def check_names(code):
    """Raises unless the code compiles, and all that it takes from our packages exists."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"(registry|flows)[\w.]+", ast.unparse(node)):
            pkgutil.resolve_name(ast.unparse(node))


def run_page(page):
    namespace = {}
    for language, code in blocks(page, "bash", "python", "toml"):
        if language == "bash":
            run_commands(code)
        elif file := re.match(r"# (\w+\.(?:py|toml))\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(compile(code, page.name, "exec"), namespace)
    return namespace


def run_commands(script):
    if " &\n" in script:
        run_in_a_shell(script)
        return
    for words in commands(script):
        if not NOT_RUN.match(" ".join(words)):
            assert words[0] == "ortship"
            # In this process, since a new one would import torch again for each command.
            result = CliRunner().invoke(main, words[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"


def run_in_a_shell(script):
    """A server and its callers, on a free port. A reply with an error's status fails the script."""
    require(shutil.which("curl"), "curl")
    assert "--port 8080" in script
    Path(".curlrc").write_text('fail\nnoproxy = "*"\n')
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "CURL_HOME": str(Path.cwd())}
    stop_on_exit = "trap 'kill $! 2>/dev/null || true; wait' EXIT\n"
    script = stop_on_exit + script.replace("8080", str(free_port()))
    done = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("{")


def write_users_files():
    write_encoder(Path(MINILM))
    write_text_head(Path("distilbert/distilbert-base-uncased-finetuned-sst-2-english"), ["NEGATIVE", "POSITIVE"])
    write_text_head(Path("cross-encoder/ms-marco-MiniLM-L6-v2"), 1)
    random = np.random.default_rng(0)
    Path("sentences.txt").write_text("\n".join(" ".join(random.choice(WORDS, 6)) for _ in range(60)), encoding="utf-8")
    write_key(Path(), "lead"), write_key(Path(), "ci")
    torch.save({"ema": random_state()}, "student.pt")
    rows = torch.randn(32, 8)
    axes = {"x": {0: "batch"}}
    torch.onnx.export(torch.nn.Linear(8, 2), (rows,), "model.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False)
    np.savez("inputs.npz", x=rows.numpy())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_parses(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("voice.onnx.json").touch()
    for _, script in blocks(page, "bash"):
        for words in commands(script):
            parse(words)
    for _, code in blocks(page, "python"):
        check_names(code)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_prose_names_only_commands_options_and_extras_that_exist(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    quoted = "\n".join(re.findall(r"`([^`\n]+)`", prose))
    options = {"--help", *OPTIONS_OF_OTHER_PROGRAMS}
    for command in main.commands.values():
        for option in command.params:
            options.update(option.opts, option.secondary_opts)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"--[a-z][\w-]+", quoted)) <= options
    assert set(re.findall(r"^ortship ([a-z-]+)", quoted, flags=re.MULTILINE)) <= main.commands.keys()
    for listed in re.findall(r"\.\[([\w,-]+)\]", quoted):
        assert set(listed.split(",")) <= extras.keys()


def test_a_wrong_example_is_found():
    with pytest.raises(click.NoSuchOption):
        parse(shlex.split("ortship promote minilm 1 --stages Production"))
    with pytest.raises(click.NoSuchOption):
        parse(shlex.split("mlflow run . -e export_student -P checkpoint=student.pt"))
    with pytest.raises(subprocess.CalledProcessError):
        parse(["make", "nothing"])
    with pytest.raises(AttributeError):
        check_names("registry.open('models:/minilm/1')")


def test_the_rows_for_developers_can_be_made():
    tables = {"VARIANTS": {}, "PROVIDERS": {}}
    for _, code in blocks(ROOT / "docs" / "development.md", "python"):
        exec(code, {**tables, "VariantSpec": VariantSpec, "Provider": Provider, "build_int4": None})
    assert all(tables.values())


@pytest.mark.slow
def test_the_readme_runs(store):
    write_encoder(Path(MINILM), layers=1)
    assert len(run_page(README)["vectors"]) == 2


@pytest.mark.slow
def test_the_manual_runs(store):
    write_users_files()
    for page in PAGES:
        if page.name not in ONLY_PARSED:
            run_page(page)
    assert registry.load("model").version == 1  # what was pulled after the rollback
