"""Exports that succeed with wrong results must end in a right model or a refusal."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from flows import Recipe, Tolerance
from flows.graph import onnx_files
from flows.prepare import prepare
from registry.devices.session import open_session
from registry.errors import ExportError, InputError
from tests.support.building import export_onnx
from tests.support.modules import Around, Tagger, assert_matches, exported, sentences, sequences

EXPORTERS = ["torchscript", "dynamo"]


class Branching(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, x):
        return x * 2 if self.condition(x) else x + 1


def branching(condition):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Branching(condition), nn.Linear(8, 8))


def inputs(*lengths):
    return [{"input": sample["x"]} for sample in sequences(*lengths)]


def test_a_branch_on_a_shape_fails_in_both_exporters_with_the_shape_and_the_layer(tmp_path):
    built = exported(tmp_path, branching(lambda x: x.shape[1] > 20), inputs(8, 16))
    for exporter in EXPORTERS:
        assert f"{exporter}: at batch=" in built.reason
    assert built.reason.count("length=32, output 'output' differs") == 2
    assert built.reason.count("the first layer that diverges is 1 (Branching)") == 2
    assert "test_onnx.py, line" in built.reason
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("condition", "where"),
    [
        (lambda x: x.shape[1] == 13, "length=13"),
        (lambda x: x.shape[1] > 700, "length=701, outside the inferred range"),
        (lambda x: x.shape[1] == 1, "length=1, outside the inferred range"),
        (lambda x: x.shape[0] == 1, "batch=1"),
        (lambda x: (x.shape[1] > 300) & (x.shape[1] < 310), "length=301, outside the inferred range"),
    ],
)
@pytest.mark.slow
def test_branches_that_the_samples_never_take_are_found(tmp_path, condition, where):
    assert where in exported(tmp_path, branching(condition), inputs(8, 16), exporter="torchscript").reason


def test_large_weights_are_in_the_graph_and_are_not_its_inputs(tmp_path):
    module = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 128))
    built = exported(tmp_path, module, inputs(8, 16), exporter="torchscript")
    assert [value.name for value in onnx.load(built.model).graph.input] == ["input"]
    assert_matches(built, module, inputs(19)[0])


def test_a_stated_range_on_one_side_of_a_branch_is_all_that_is_covered(tmp_path):
    module = branching(lambda x: x.shape[1] > 20)
    built = exported(tmp_path, module, inputs(8, 16), ranges={"length": (1, 20)})
    assert_matches(built, module, inputs(19)[0])
    assert list(map(str, built.coverage.sizes["length"])) == ["1 to 20"]


def test_a_baked_in_length_is_blamed_on_the_code_that_took_it(tmp_path):
    module = Around(lambda self, x: self.layer(x).sum(1) / len(x[0]))
    built = exported(tmp_path, module, sequences(8, 16), exporter="torchscript")
    assert "Around.forward itself" in built.reason


def test_int_of_a_size_ends_in_a_right_model_or_a_refusal(tmp_path):
    module = Around(lambda self, x: self.layer(x).sum(1) / int(x.shape[1]))
    built = exported(tmp_path, module, sequences(8, 16))
    if not built.reason:
        assert_matches(built, module, sequences(77)[0])
    assert "torchscript: at" in built.reason or "torchscript: at" in built.settings["passed_over"][0]


@pytest.mark.slow
def test_a_transformer_layer_whose_length_one_exporter_bakes_in_goes_to_the_other(tmp_path):
    torch.manual_seed(0)
    module = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True)
    padding = {length: torch.arange(length) >= torch.tensor([[length], [3]]) for length in (5, 9, 41)}
    *samples, unseen = [{"src": torch.randn(2, n, 8), "src_key_padding_mask": mask} for n, mask in padding.items()]
    built = exported(tmp_path, module, samples)
    assert module.training
    assert built.settings["exporter"] == "dynamo" and "torchscript: at " in built.settings["passed_over"][0]
    assert_matches(built, module, unseen)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_shipped_graph_is_one_folded_file_with_no_local_path(tmp_path, exporter):
    module = Tagger()
    built = exported(tmp_path, module, sentences(6, 9), exporter=exporter)
    assert_matches(built, module, sentences(17)[0])
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    data, graph = built.model.read_bytes(), onnx.load(built.model).graph
    assert b".py" not in data and str(Path(__file__).parents[4]).encode() not in data
    weights = {initializer.name for initializer in graph.initializer}
    products = [node for node in graph.node if node.op_type in ("MatMul", "Gemm")]
    assert products and all(node.input[1] in weights for node in products)
    assert [dim.dim_param for dim in graph.input[0].type.tensor_type.shape.dim] == ["batch", "length"]


def test_large_weights_are_shipped_in_one_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "SIDE_FILE_BYTES", 1000)
    module = Tagger()
    built = exported(tmp_path, module, sentences(6, 9))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_matches(built, module, sentences(17)[0])


def test_a_bf16_transformers_model_exports_its_model_output(tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    module = BertForMaskedLM(BertConfig(vocab_size=50, **sizes)).bfloat16()
    *samples, unseen = [{"input_ids": one["ids"], "attention_mask": one["mask"]} for one in sentences(6, 9, 31)]
    outputs = open_session(exported(tmp_path, module, samples).model).run({k: v.numpy() for k, v in unseen.items()})
    np.testing.assert_allclose(outputs["logits"], module.float().eval()(**unseen).logits.detach(), atol=1e-5)


def test_unused_boolean_and_returned_inputs_keep_their_place(tmp_path):
    module = Around(
        lambda self, unused, x, keep: {"y": self.layer(x) * keep, "x": x, "best": x.argmax(-1), "on": ~keep}
    )
    sample = {"unused": torch.arange(3), "x": torch.randn(2, 8), "keep": torch.tensor([[True], [False]])}
    session = open_session(exported(tmp_path, module, [sample]).model)
    outputs = session.run({name: value.numpy() for name, value in sample.items()})
    assert [value.name for value in session.ort.get_inputs()] == ["unused", "x", "keep"]
    for actual, expected in zip(outputs.values(), module(**sample).values(), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-6)


def test_opset_17_is_written_in_a_format_that_its_runtimes_read(tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    built = exported(tmp_path, module, inputs(3, 4), opset=17)
    model = onnx.load(built.model)
    assert ([(item.domain, item.version) for item in model.opset_import], model.ir_version) == ([("", 17)], 8)
    assert_matches(built, module, inputs(9)[0])


def test_dynamo_never_passes_off_another_opset_as_the_pinned_one(tmp_path):
    module = Around(lambda self, x: torch.cat(self.layer(x).chunk(2, -1)[::-1], -1).mean(1))
    try:
        built = exported(tmp_path, module, sequences(3, 4), exporter="dynamo", opset=17)
    except ExportError as error:
        assert "could not be exported at opset 17" in str(error)
    else:
        assert onnx.load(built.model).opset_import[0].version == 17
        assert_matches(built, module, sequences(9)[0])


def test_a_tensor_that_is_flattened_twice_keeps_both_shapes(tmp_path):
    module = Around(lambda self, x: self.layer(x.flatten(1)[:, :8]) + x.flatten(0, 1).mean(0))
    built = exported(tmp_path, module, sequences(3, 4), exporter="torchscript")
    assert_matches(built, module, sequences(9)[0])


def test_an_operator_of_a_later_opset_raises_the_opset_unless_it_is_pinned(tmp_path):
    def shifted(self, x):
        image, matrix = x[:, None], torch.tensor([[1, 0, 0.2], [0, 1, 0]]).expand(x.shape[0], 2, 3)
        grid = nn.functional.affine_grid(matrix, image.shape, align_corners=False)
        return nn.functional.grid_sample(image, grid, align_corners=False)

    module = Around(shifted)
    built = exported(tmp_path / "free", module, sequences(3, 4), exporter="torchscript")
    assert built.settings["opset"] == 20
    assert_matches(built, module, sequences(9)[0])
    with pytest.raises(ExportError, match=r"at opset 18.*added in version 20"):
        exported(tmp_path / "pinned", module, sequences(3, 4), exporter="torchscript", opset=18)


def test_an_operator_with_no_onnx_form_is_named(tmp_path, capfd):
    with pytest.raises(ExportError, match=r"torchscript: .*linalg_eigvalsh"):
        module = Around(lambda self, x: torch.linalg.eigvalsh(x @ x.transpose(1, 2)))
        exported(tmp_path, module, sequences(3), exporter="torchscript")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("pin", [{"opset": 7}, {"opset": 99}])
def test_an_unknown_opset_is_refused(tmp_path, pin):
    with pytest.raises(InputError, match=str(*pin.values())):
        exported(tmp_path, nn.Linear(8, 8), inputs(3), **pin)


def test_a_branch_is_found_under_an_absolute_tolerance_too(tmp_path):
    job = prepare(Recipe(branching(lambda x: x.shape[1] == 13), inputs(8, 16)))
    assert "length=13" in export_onnx(job, tmp_path, Tolerance(max_abs=1e-4), exporter="torchscript").reason
