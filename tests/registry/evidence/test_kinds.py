"""A mean over all samples cannot hide one kind of them."""

from dataclasses import replace

import numpy as np

from registry.bundle.evidence import Tolerance
from registry.bundle.golden import Sample
from registry.evidence.gates import Gate
from registry.tasks import tensors

GATE = Gate(tensors.TASK, {}, Tolerance(cosine_mean=0.998, cosine_worst=0.985))


def test_a_kind_that_misses_a_mean_fails_though_the_whole_set_keeps_it():
    random, samples, outputs = np.random.default_rng(0), [], []
    for kind, rows, noise in (("sentences", 90, 0.02), ("short texts", 10, 0.1)):
        vectors = random.standard_normal((rows, 256))
        samples.append(Sample({}, {"y": vectors}, kind=kind))
        outputs.append({"y": vectors + noise * random.standard_normal(vectors.shape)})

    verdict = GATE.judge_calls(samples, outputs)
    [reason] = verdict.reasons
    assert reason.startswith("mean cosine") and reason.endswith("on short texts")
    assert verdict.by_kind["short texts"].cosine_mean < 0.998 < verdict.by_kind["sentences"].cosine_mean
    assert not GATE.judge_calls([replace(sample, kind="") for sample in samples], outputs).reasons
    assert not GATE.for_few_rows().judge_calls(samples, outputs).reasons
