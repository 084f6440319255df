import pytest

import registry
from registry.operations.comparison import Timing
from registry.operations.review import is_slower
from tests.support.bundles import write_bundle


def compare(tmp_path, first, second, **options):
    write_bundle(tmp_path / "first", **first), write_bundle(tmp_path / "second", **second)
    return registry.compare(tmp_path / "first", tmp_path / "second", threads=1, **options)


def test_both_run_on_the_same_inputs_and_are_timed_at_the_typical_shape(tmp_path):
    found = compare(tmp_path, {"metrics": {"score": 1.0}}, {"scale": 1.5, "metrics": {"score": 2.0}}, variant="onnx")
    assert found.difference.rel_l2_worst == pytest.approx(0.5, abs=1e-5)
    assert (found.timing.inputs, found.second.variant, found.second.metrics) == ("batch=4", "onnx", {"score": 2.0})
    assert found.timing.rounds >= 5
    assert found.signature_conflicts == found.index_conflicts == []


def test_encoders_are_compared_on_text(tmp_path):
    found = compare(tmp_path, {"encoder": True}, {"encoder": True, "seed": 1})
    assert found.timing.inputs == "6 golden texts"
    assert found.difference.cosine_mean < 0.9
    assert found.index_conflicts


def test_versions_with_no_inputs_in_common_are_not_run(tmp_path):
    found = compare(tmp_path, {}, {"input_name": "z"})
    assert (found.timing, found.difference) == (None, None)
    assert "input 'x' is gone" in found.signature_conflicts


@pytest.mark.parametrize(
    ("first_ms", "second_ms", "ratio_low", "slower"),
    [(10, 15, 1.4, True), (10, 15, 1.1, False), (10, 12, 1.2, False), (0.01, 0.02, 1.9, False)],
)
def test_a_slowdown_must_stand_clear_of_the_noise(first_ms, second_ms, ratio_low, slower):
    assert is_slower(Timing("", first_ms, second_ms, second_ms / first_ms, ratio_low, 2, 9), 1.25) is slower
