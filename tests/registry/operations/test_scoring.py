"""`promote` and `compare` score both versions on a file. The sample texts are model-written."""

import json

import pytest
from click.testing import CliRunner

import registry
from flows.cli import main
from registry.bundle.files import sha256_of
from registry.bundle.manifest import MANIFEST_NAME
from registry.errors import GateError, InputError
from registry.storage.reference import MANIFEST_TAG
from registry.storage.store import Store
from tests.support.bundles import write_bundle
from tests.support.publishing import add_versions, stored_file
from tests.support.task_bundles import picture, write_task_bundle

pytestmark = pytest.mark.usefixtures("store")
TEXTS = ["the cat sat", "a dog ran far", "home", "the mat", "a cat ran home", "dog", "far far", "sat on a mat"]


def add(folder, task, *versions):
    """Register a version for each set of keywords, and promote the first."""
    client = Store().client
    client.create_registered_model("m")
    for number, keywords in enumerate(versions):
        root = folder / str(number)
        if task == "embed":
            write_bundle(root, encoder=True, **keywords)
        else:
            write_task_bundle(root, task, **keywords)
        pin = {MANIFEST_TAG: sha256_of(root / MANIFEST_NAME)}
        client.create_model_version("m", str(root), tags=pin, description="PASSED")
    registry.promote("m", 1, alias="a")


def write_examples(path, task):
    """Write examples that version 1 gets right."""
    if task == "classify-image":
        for label, colour in [("red", "red"), ("green", "lime"), ("blue", "blue")]:
            (path / label).mkdir(parents=True)
            (path / label / "a.png").write_bytes(picture(colour))
        return path
    model = registry.load("models:/m/1", variant="onnx")
    if task == "tag":
        rows = [["text"], *([text] for text in TEXTS)]
    elif task == "classify":
        rows = [["text", "label"], *([text, model.predict([text])[0]["label"]] for text in TEXTS)]
    else:
        rows = [["sentence1", "sentence2", "score"]]
        for text in TEXTS[1:]:
            rows.append([TEXTS[0], text, f"{score_of(model, TEXTS[0], text):.6f}"])
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    return path


def score_of(model, *pair):
    if model.task == "rerank":
        return model.predict([pair])[0]
    first, second = model.predict(list(pair))
    return first @ second / ((first @ first) * (second @ second)) ** 0.5


@pytest.mark.parametrize("task", ["embed", "rerank", "classify", "tag", "classify-image"])
@pytest.mark.slow
def test_a_worse_version_is_refused_and_an_equal_one_passes(tmp_path, task):
    add(tmp_path, task, {}, {"seed": 1}, {})
    path = write_examples(tmp_path / "eval.tsv", task)
    with pytest.raises(GateError, match=r"task metric: on \d examples of eval.tsv, .* 100 \(onnx\) to .* is a drop"):
        registry.promote("m", 2, alias="a", evaluation=path)
    done = registry.promote("m", 3, alias="a", evaluation=path, max_slowdown=100)
    assert [check.outcome for check in done.checks if check.name == "task metric"] == ["passed"]


def test_labels_in_another_order_are_matched_by_name_and_never_by_index(tmp_path):
    add(tmp_path, "classify", {}, {"labels": ["fair", "good", "bad"]})
    path = write_examples(tmp_path / "eval.tsv", "classify")
    arguments = ["compare", "models:/m/1", "models:/m/2", "--eval", str(path), "--eval-columns", "1,2", "--json"]
    found = json.loads(CliRunner().invoke(main, arguments).stdout)
    assert (found["first"]["metrics"], found["second"]["metrics"]) == ({"accuracy": 100}, {"accuracy": 0})
    path.write_text("text\tlabel\nthe cat sat\t0\na dog ran far\t1\n")
    with pytest.raises(InputError, match="Give each label by its name"):
        registry.promote("m", 2, alias="a", evaluation=path)


def test_a_holder_that_cannot_be_scored_is_an_objection(tmp_path):
    add(tmp_path, "classify", {}, {"seed": 1})
    (tmp_path / "eval.tsv").write_text("text\tlabel\nthe cat sat\tgood\n")
    stored_file("m", 1, "onnx/model.onnx").write_bytes(b"")
    with pytest.raises(GateError, match="could not both be scored"):
        registry.promote("m", 2, alias="a", evaluation=tmp_path / "eval.tsv")


def test_examples_that_cannot_be_used_are_not_ignored(tmp_path):
    add_versions(tmp_path / "b", "m", 2)
    with pytest.raises(InputError, match="does not exist"):
        registry.promote("m", 1, alias="a", evaluation=tmp_path / "absent.tsv")
    with pytest.raises(InputError, match="none was given"):
        registry.promote("m", 1, alias="a", eval_columns="1,2")
    with pytest.raises(InputError, match="have the task tensors"):
        registry.compare("models:/m/1", "models:/m/2", evaluation=tmp_path)
