"""Registered versions with a fault or awkward text in them."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from flows.publish.register import publish
from flows.publish.tracking import export_run
from registry.bundle.evidence import Candidate, WorstSample
from registry.bundle.files import describe_folder, sha256_of
from registry.bundle.manifest import MAIN, MANIFEST_NAME, Part, Source, Variant, parse_manifest
from registry.storage.reference import MANIFEST_TAG
from registry.storage.store import Store
from tests.support.bundles import WIDTH, write_bundle

AWKWARD = (
    "<img src=x onerror=alert(1)><script>alert(2)</script> **bold** _slanted_ [link](http://127.0.0.1/) `code` | "
    "'one' \"two\" &amp; @someone :smile: $x$ --> \x1b[31m\n# heading"
)
AWKWARD_NAME = "<b>it's \"a\" **model** `x` 100% \\ OR name LIKE '%"


def write_changed(folder, *changes, **bundle):
    """Write a bundle, after each of `changes` has turned `(folder, manifest)` into another manifest."""
    manifest = write_bundle(folder, **bundle)
    for change in changes:
        manifest = change(folder, manifest)
    (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())
    return folder


def publish_version(folder, name, *changes, **bundle):
    return publish_folder(write_changed(folder, *changes, **bundle), name)


def add_version(folder, name, *changes, **bundle):
    """Register a bundle where it lies, with no run and no report: much quicker, but for a SQLite store only."""
    pin = {MANIFEST_TAG: sha256_of(write_changed(folder, *changes, **bundle) / MANIFEST_NAME)}
    client = Store().client
    if not client.search_registered_models():
        client.create_registered_model(name)
    return int(client.create_model_version(name, str(folder), tags=pin, description="PASSED").version)


def publish_folder(folder, name):
    store = Store()
    with export_run(store, name, {}) as run_id:
        return publish(store, run_id, folder, name)


def add_versions(folder, name, count):
    return [add_version(folder / str(number), name) for number in range(count)]


def stored_file(name, version, path):
    """Where a SQLite store keeps one file of a version."""
    return Path(Store().client.get_model_version_download_uri(name, str(version)).removeprefix("file://"), path)


def move_in_ui(name, version, stage, archive=False):
    """The call that MLflow's UI makes; its "archive existing" box is off by default."""
    Store().client.transition_model_version_stage(name, str(version), stage, archive)


def with_variant(manifest, name, **changes):
    """Change fields of a variant, or of its only part."""
    variant = manifest.variants[name]
    of_part = {key: value for key, value in changes.items() if key in Part.model_fields}
    own = {key: value for key, value in changes.items() if key in Variant.model_fields}
    if of_part:
        own["parts"] = {MAIN: variant.parts.get(MAIN, Part()).replace(**of_part)}
    return manifest.replace(variants=manifest.variants | {name: variant.replace(**own)})


def slowed(folder, manifest):
    """The same answers after thousands of times the work, which the recorded latency does not show."""
    for name in ("onnx", "int8"):
        model = onnx.load(folder / name / "model.onnx")
        model.graph.node[-1].output[0] = "answer"
        sizes = {"widen": (WIDTH, 512), "square": (512, 512), "narrow": (512, WIDTH)}
        model.graph.initializer.extend(numpy_helper.from_array(np.zeros(s, np.float32), n) for n, s in sizes.items())
        steps = ["widen", *["square"] * 40, "narrow"]
        flow = ["x", *(f"step{index}" for index in range(len(steps)))]
        model.graph.node.extend(helper.make_node("MatMul", [flow[i], w], [flow[i + 1]]) for i, w in enumerate(steps))
        model.graph.node.append(helper.make_node("Add", ["answer", flow[-1]], ["y"]))
        onnx.save(model, folder / name / "model.onnx")
        manifest = with_variant(manifest, name, files=describe_folder(folder, folder / name))
    return manifest


def searched(folder, manifest):
    parity = manifest.variants["int8"].evidence[0].parity
    candidates = (
        Candidate(name="dynamic", parity=parity, latency_ms=2.0, size=300, meets_bar=True, chosen=True),
        Candidate(name="static", parity=parity.replace(rel_l2_mean=0.3), latency_ms=1.5, size=200),
        Candidate(name="blockwise", note="did not build"),
    )
    return with_variant(manifest, "int8", candidates=candidates)


def awkward(folder, manifest):
    """Markup, quotes and terminal escapes wherever a user's text can land."""
    sample = WorstSample(shape="batch=1", output="y", rel_l2=0.1, cosine=0.9, text=AWKWARD)
    evidence = manifest.variants["int8"].evidence[0].replace(metrics={AWKWARD: 1.0}, worst=(sample,))
    candidates = (Candidate(name=AWKWARD, parity=evidence.parity, latency_ms=1.0, note=AWKWARD),)
    changed = with_variant(
        manifest, "int8", evidence=(evidence,), reason=AWKWARD, candidates=candidates, settings={AWKWARD: AWKWARD}
    )
    return parse_manifest(changed.replace(source=Source(kind="checkpoint", name=AWKWARD), notes=(AWKWARD,)).to_bytes())
