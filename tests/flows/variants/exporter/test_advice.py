"""Users of export-model and --onnx have no forward() and no recipe, so no advice may speak of those."""

import re

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx import parser

from flows.cli import main
from flows.recipe import Provenance
from registry.bundle.manifest import Source
from registry.errors import ExportError
from tests.support.modules import Around, exported, sequences

OWN_CODE = re.compile(r"forward|recipe|(write|move) (that|it)", re.IGNORECASE)
BY_NAME = Provenance(Source(kind="pretrained", name="someone/model"))


def advice(folder, forward, provenance):
    try:
        built = exported(folder, Around(forward), sequences(9, 12, 5), exporter="torchscript", provenance=provenance)
    except ExportError as error:
        return str(error)
    return built.reason or " ".join(built.settings["warnings"])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.layer(x) / len(x[0].tolist()), "cannot be exported by name"),
        (lambda self, x: torch.linalg.eigvalsh(x.mT @ x), "cannot be exported by name"),
        (lambda self, x: -x if x.abs().max() > 500 else self.layer(x), "only the path that was traced"),
    ],
    ids=["wrong graph", "no graph", "one path"],
)
def test_only_who_has_code_is_told_to_change_it(tmp_path, forward, message):
    assert OWN_CODE.search(advice(tmp_path / "own", forward, Provenance()))
    by_name = advice(tmp_path / "by name", forward, BY_NAME)
    assert message in by_name and not OWN_CODE.search(by_name)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"b": np.ones((2, 4)), "c": np.ones((2, 4))}, "no array named 'a'"),
        ({"a": np.ones((2, 3))}, "does not run on"),
        ({"a": np.full((2, 4), [0.25, 7.5, -3.125, 1.75])}, "--user-text"),
    ],
)
def test_advice_on_an_onnx_file_needs_no_code(store, tmp_path, arrays, message):
    # It gives NaN for any values but those of the last case, and so for every stand-in.
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[n, 4] a) => (float[n, 4] y) {
        only = Constant<value = float[4] {0.25, 7.5, -3.125, 1.75}>()
        gap = Sub(a, only) size = Abs(gap) below = Neg(size) y = Sqrt(below) }"""
    onnx.save(parser.parse_model(text), tmp_path / "a.onnx")
    np.savez(tmp_path / "a.npz", **arrays)
    files = ["--onnx", str(tmp_path / "a.onnx"), "--inputs", str(tmp_path / "a.npz")]
    result = CliRunner().invoke(main, ["export-module", *files, "--name", "a", "--variants", "onnx", "--threads", "1"])
    assert result.exit_code == 1 and message in result.stderr and not OWN_CODE.search(result.stderr)
