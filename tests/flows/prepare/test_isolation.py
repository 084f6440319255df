import contextlib
import copy
import random
import threading

import mlflow
import numpy as np
import pytest
import torch
from torch import nn

import flows
import registry
from flows.prepare.isolation import working_copy
from tests.support.modules import Tagger, assert_matches, exported, sequences


class MidTraining(nn.Module):
    """What deepcopy refuses or shares: a kept activation, a lock, and a closure over the module itself."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)
        self.lock = threading.Lock()
        self.finish = lambda hidden: self.drop(self.norm(hidden.mean(1)))
        self.layer.register_forward_hook(lambda layer, inputs, output: output * 2)
        self.layer.register_full_backward_hook(lambda *arguments: None)

    def forward(self, x):
        self.kept = [self.layer(x)]
        return self.finish(self.kept[0])


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


def seed():
    random.seed(5), np.random.seed(5), torch.manual_seed(5)


def test_an_export_inside_a_training_loop_and_a_run_leaves_all_as_it_was(store):
    module, samples = MidTraining(), sequences(4, 6)
    module(samples[0]["x"].clone().requires_grad_()).sum().backward()
    module.norm.eval()
    modes, kept = [part.training for part in module.modules()], module.kept
    state, gradient = copy.deepcopy(module.state_dict()), module.layer.weight.grad.clone()
    seed()
    expected = draws()
    with mlflow.start_run() as run, torch.autocast("cpu"):
        seed()
        result = flows.export(flows.Recipe(module, samples), name="live", step=7, variants=["onnx"], threads=1)
        assert mlflow.active_run().info.run_id == run.info.run_id
        assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
        assert draws() == expected
    assert [part.training for part in module.modules()] == modes and module.kept is kept
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert module.layer.weight.requires_grad and torch.equal(module.layer.weight.grad, gradient)
    assert result.manifest.source.step == 7
    x = torch.randn(3, 5, 8)
    served = registry.load("models:/live/1", threads=1).run({"x": x.numpy()})["output"]
    np.testing.assert_allclose(served, module.eval()(x).detach(), atol=1e-5)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, contextlib.nullcontext])
def test_wrappers_come_off_at_any_depth(tmp_path, context):
    inner = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
    wrapped = nn.DataParallel(nn.Sequential(torch.compile(inner, backend="eager")))
    assert list(working_copy(wrapped).state_dict()) == ["0.0.weight", "0.0.bias"]
    with context():
        built = exported(tmp_path, wrapped, [{"input": torch.randn(2, 8)}])
    assert_matches(built, inner, {"input": torch.randn(5, 8)})


def test_a_module_that_writes_to_its_weights_writes_only_to_the_copy():
    module = nn.Embedding(5, 8, max_norm=0.1)
    before = module.weight.clone()
    working_copy(module)(torch.arange(5))
    assert torch.equal(module.weight, before)


def test_tied_weights_stay_tied_and_are_shared_only_on_request():
    module = Tagger()
    own, shared = working_copy(module), working_copy(module, share_weights=True)
    assert own.head.weight is own.tokens.weight
    assert own.head.weight.data_ptr() != module.head.weight.data_ptr() == shared.head.weight.data_ptr()
