import tracemalloc

import numpy as np
import pytest

from flows.graph import onnx_files
from flows.graph.layer_groups import find_layer_groups
from flows.variants.quantize.calibrated import calibrate
from flows.variants.quantize.calibration import BINS, Statistics, threshold
from tests.support.quantizing import normal


def test_statistics_of_uneven_batches_equal_those_of_the_whole():
    rows = normal(1000, 6) @ normal(6, 6, seed=1) + 1000  # a mean that would cancel in float32
    batches = np.split(rows, [1, 8, 500])
    seen = Statistics(batches[0], correlate=True)
    for batch in batches:
        seen.add(batch)
    assert np.array_equal([seen.low, seen.high], [rows.min(axis=0), rows.max(axis=0)])
    np.testing.assert_allclose(seen.mean, rows.mean(axis=0, dtype=np.float64), rtol=1e-6)
    np.testing.assert_allclose(seen.covariance(), np.cov(rows.T, bias=True), atol=1e-3)
    late = sum(row in rows[500:].tolist() for row in seen.reservoir.tolist())
    assert 0.35 < late / len(seen.reservoir) < 0.65


@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_a_rare_outlier_is_clipped_and_the_bulk_is_not(method):
    values = np.append(np.abs(normal(500_000)), 60)
    assert 3 < threshold(np.histogram(values, BINS, (0, 60))[0], 60, method) < 10


@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_an_even_spread_is_not_clipped(method):
    assert threshold(np.full(BINS, 100), 1.0, method) == 1


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy"])
def test_every_sample_counts_and_none_is_kept(encoder, method):
    onnx, job = encoder
    model = onnx_files.load(onnx)

    def peak_memory(samples):
        tracemalloc.start()
        calibrated = calibrate(model, find_layer_groups(model), samples, threads=1)
        calibrated.ranges(False, method)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert {seen.rows for seen in calibrated.statistics.values()} == {sum(one["ids"].size for one in samples)}
        return peak

    assert peak_memory(list(job.calibration) * 10) < 1.3 * peak_memory(job.calibration)
