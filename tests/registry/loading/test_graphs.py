"""A version with several graphs opens and replays them together, or not at all."""

import pickle
import shutil

import numpy as np
import pytest

import registry
from registry.errors import BundleError, GateError, InputError
from registry.loading.compatibility import manifest_conflicts
from tests.support.bundles import feeds, weights, write_bundle, write_chain
from tests.support.versions import flip_bit, rewrite, run_python

EXPECTED = feeds()["x"] @ weights(seed=0) @ weights(seed=1)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_chain(folder := tmp_path_factory.mktemp("chain"))
    return folder


@pytest.fixture
def chain(original, tmp_path):
    return shutil.copytree(original, tmp_path / "chain")


def answer(model):
    return model.graphs["second"].run({"x": model.graphs["first"].run(feeds())["y"]})["y"]


def give_other_numbers(folder, variant):
    shutil.copy(folder / variant / "first/model.onnx", folder / variant / "second/model.onnx")
    rewrite(folder)


def refuse_to_open(folder, variant):
    rewrite(folder, lambda manifest: manifest["variants"][variant]["parts"]["second"].update(session_config={"a": "1"}))


def test_each_graph_runs_by_its_name(original):
    model = registry.load(original, threads=1)
    assert (model.variant, list(model.graphs)) == ("int8", ["first", "second"])
    np.testing.assert_allclose(answer(model), EXPECTED, atol=0.03 * np.abs(EXPECTED).max())
    with pytest.raises(InputError, match=r"has the graphs first, second.*model\.graphs\['first'\]\.run"):
        model.run(feeds())
    with pytest.raises(InputError, match=r"no graph 'third'\. It has: first, second"):
        model.graphs["third"]


def test_a_graph_leaves_the_cores_to_the_next(original):
    options = registry.load(original, threads=2).graphs["first"].session.get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


@pytest.mark.parametrize(
    ("spoil", "reason"), [(give_other_numbers, "second: worst relative L2"), (refuse_to_open, "not allowed")]
)
def test_one_bad_graph_takes_its_whole_variant_out(chain, spoil, reason):
    spoil(chain, "int8")
    model = registry.load(chain, threads=1)
    assert model.variant == "onnx"
    assert reason in model.passed_over[-1]
    np.testing.assert_allclose(answer(model), EXPECTED, atol=1e-4)  # No int8 graph is this exact.
    spoil(chain, "onnx")
    with pytest.raises(GateError, match=rf"int8 on cpu: .*{reason}.*onnx on cpu: .*{reason}"):
        registry.load(chain, threads=1)


@pytest.mark.parametrize("path", ["int8/second/model.onnx", "golden/second/000.safetensors"])
def test_a_damaged_file_of_the_last_graph_stops_the_load(chain, path):
    flip_bit(chain / path)
    with pytest.raises(BundleError, match=f"{path} does not match"):
        registry.load(chain, threads=1)


def test_a_version_without_a_graph_cannot_take_its_place(original, tmp_path):
    several, one = registry.load(original, threads=1).manifest, write_bundle(tmp_path)
    assert manifest_conflicts(several, several) == []
    assert "the graph 'second' is gone" in manifest_conflicts(several, one)
    assert "it has several graphs, so model.run no longer names one" in manifest_conflicts(one, several)


UNPICKLED_AND_FORKED = """
import json, os, pickle, sys
import numpy as np

def answer():
    hidden = model.graphs["first"].run({"x": np.array(json.loads(sys.argv[2]), "float32")})["y"]
    return model.graphs["second"].run({"x": hidden})["y"].tolist()

model = pickle.loads(bytes.fromhex(sys.argv[1]))
expected, parents = answer(), [graph.session for graph in model.graphs.values()]
if (child := os.fork()) == 0:
    assert answer() == expected
    assert not any(graph.session in parents for graph in model.graphs.values())
    os._exit(0)
print(json.dumps([model.variant, expected, os.waitpid(child, 0)[1]]))
"""


def test_a_pickle_and_a_fork_open_every_graph_again(original):
    model = registry.load(original, variant="onnx", threads=2)
    (variant, found, status), errors = run_python(
        UNPICKLED_AND_FORKED, pickle.dumps(model).hex(), feeds()["x"].tolist()
    )
    assert (variant, status) == ("onnx", 0), errors
    np.testing.assert_allclose(found, EXPECTED, atol=1e-4)
