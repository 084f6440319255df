"""Only sizes that an export checked are served."""

import time

import numpy as np
import pytest
import torch

import flows
import registry
from registry.errors import InputError
from tests.support.modules import Around, exported, sequences


def taking(accepts):
    def forward(self, x):
        if not accepts(x.shape[1]):
            raise ValueError("not this length")
        return self.layer(x).mean(1)

    return Around(forward)


@pytest.mark.parametrize(
    ("accepts", "covered"),
    [
        (lambda length: True, ["1 to 2048"]),
        (lambda length: length <= 40, ["1 to 40"]),
        (lambda length: length != 100, ["1 to 99", "101 to 2048"]),
        (lambda length: length % 4 == 0, ["4 to 2048 in steps of 4"]),
    ],
)
def test_probed_sizes_are_covered_but_not_those_that_the_module_refuses(tmp_path, accepts, covered):
    built = exported(tmp_path, taking(accepts), sequences(8, 16), exporter="torchscript")
    assert list(map(str, built.coverage.sizes["length"])) == covered


@pytest.mark.slow
def test_what_a_slow_module_was_spared_is_not_covered(tmp_path):
    def forward(self, x):
        time.sleep(0.55 if x.shape[1] > 32 else 0)
        return self.layer(x[:, -128:] if x.shape[1] > 128 else x).mean(1)

    built = exported(tmp_path, Around(forward), sequences(8, 16), exporter="torchscript")
    assert built.wrong or built.coverage.sizes["length"][-1].max <= 128


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x - x.mean(0),
        lambda self, x: x / x.shape[0],
        lambda self, x: x + torch.arange(x.shape[0])[:, None, None],
        lambda self, x: (x, x.sum()),
        lambda self, x: x[:, 0] @ x[:, 0].T,
    ],
)
def test_rows_that_depend_on_their_batch_are_never_split(tmp_path, forward):
    built = exported(tmp_path, Around(forward), sequences(8, 16), exporter="torchscript")
    assert not built.wrong and built.coverage.independent_axis is None


@pytest.mark.slow
def test_a_large_batch_is_split_and_an_unchecked_length_is_refused(name):
    module = Around(lambda self, x, gain: {"y": self.layer(x).transpose(0, 1) * gain, "z": x.mean(1)})
    samples = [sample | {"gain": torch.tensor(2.0)} for sample in sequences(8, 16)]
    recipe = flows.Recipe(module, samples, ranges={"batch": (2, 4), "length": (4, 20)})
    model = registry.load(f"models:/{name}/{flows.export(recipe, name, variants=['onnx'], threads=1).version}")
    x, gain = sequences(5, batch=9)[0]["x"], np.array(3, np.float32)
    for outputs in (model.run({"x": x.numpy(), "gain": gain}), model.bind({"x": x.numpy()})({"gain": gain})):
        for output, expected in module(x=x, gain=3).items():
            np.testing.assert_allclose(outputs[output], expected.detach(), atol=1e-5)
    for shape, wider in [((9, 21, 8), r"'length': \(4, 21\)"), ((1, 5, 8), r"'batch': \(1, 4\)")] * 2:
        for run in (model.run, model.bind({})):
            with pytest.raises(InputError, match=wider):
                run({"x": np.zeros(shape, np.float32), "gain": gain})
