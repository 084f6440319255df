import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.bundle.evidence import CPU
from registry.bundle.manifest import MAIN
from registry.bundle.signature import Axis
from registry.devices.engines import golden_to_replay
from registry.devices.nvidia import Gpu
from registry.devices.providers import CUDA, DML, OPENVINO, TENSORRT, TENSORRT_RTX, WEBGPU
from registry.errors import DeviceError, GateError, InputError
from registry.evidence.here import placements_here
from tests.support.bundles import write_bundle
from tests.support.devices import A10, H100, evidence, gpu_host, machine, select, with_gpu_variants

ON_A10 = (evidence(TENSORRT, gpu=A10),)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundle"))


def order(selection):
    return [f"{choice.variant}@{choice.placement.label}" for choice in selection.choices]


def target_of(choice):
    return choice.placement.targets[MAIN]


def why(selection, start):
    return next(reason for reason in selection.passed_over if reason.startswith(start))


def with_evidence(manifest, name, *added):
    variant = manifest.variants[name]
    return manifest.replace(variants=manifest.variants | {name: variant.replace(evidence=(*variant.evidence, *added))})


def test_auto_goes_down_tensorrt_cuda_directml_and_the_cpu(tiny):
    manifest = with_gpu_variants(tiny, fp16=[evidence(CUDA, gpu=A10)], engine=ON_A10)
    assert order(select(manifest, machine=machine(TENSORRT, CUDA, DML, gpus=(A10,)))) == [
        *("engine-fp16@tensorrt", "fp16@cuda", "onnx@cuda", "onnx@dml", "int8@cpu", "onnx@cpu")
    ]


def test_auto_says_why_it_passed_over_each_device(tiny, caplog):
    selection = select(tiny, machine=machine(TENSORRT, CUDA))
    assert order(selection) == ["int8@cpu", "onnx@cpu"]
    assert "no NVIDIA GPU" in why(selection, "cuda")
    assert "no NVIDIA GPU" in why(selection, "tensorrt:")
    assert "onnxruntime-directml" in why(selection, "dml")
    assert "Serving on the CPU although CUDAExecutionProvider is installed" in caplog.text


def test_a_host_with_no_gpu_build_is_not_warned(tiny, caplog):
    select(tiny, machine=machine())
    assert not caplog.records


def test_a_pass_on_the_cpu_is_no_evidence_for_a_gpu(tiny):
    selection = select(with_gpu_variants(tiny), machine=gpu_host())
    assert order(selection)[0] == "onnx@cuda"
    assert "ortship verify" in why(selection, "fp16 on cuda")
    assert "ortship verify" in why(selection, "engine-fp16 on tensorrt")


@pytest.mark.parametrize(("name", "first"), [("fp16", "fp16@cuda"), ("engine-fp16", "engine-fp16@tensorrt")])
def test_an_unmeasured_variant_can_be_asked_for_by_name(tiny, name, first):
    assert order(select(with_gpu_variants(tiny), variant=name, machine=gpu_host()))[0] == first


def test_evidence_from_this_gpu_outweighs_that_from_another(tiny):
    manifest = with_gpu_variants(tiny, fp16=[evidence(CUDA, "failed", H100), evidence(CUDA, gpu=A10)])
    assert order(select(manifest, device="cuda:0", machine=gpu_host(A10, H100))) == ["fp16@cuda", "onnx@cuda"]
    on_h100 = select(manifest, device="cuda:1", machine=gpu_host(A10, H100))
    assert order(on_h100) == ["onnx@cuda:1"]
    assert "failed on NVIDIA H100" in why(on_h100, "fp16")


def test_int8_that_failed_on_one_cpu_is_still_served_on_others_and_onnx_everywhere(tiny):
    def failing_on(cpu):
        failed = evidence(CPU, "failed", cpu=cpu)
        return select(with_evidence(with_evidence(tiny, "int8", failed), "onnx", failed), machine=machine())

    assert order(failing_on("Test CPU")) == ["onnx@cpu"]
    assert order(failing_on("Another CPU")) == ["int8@cpu", "onnx@cpu"]


@pytest.mark.parametrize(
    ("needs", "host", "reason"),
    [
        ({}, gpu_host(H100), "built for SM 86 and NVIDIA H100 is SM 90"),
        ({}, gpu_host(release="10.14.1.2"), "built with tensorrt 10.13.3.9 and this host has 10.14.1.2"),
        ({"version_compatible": True}, gpu_host(release="10.9.0.1"), "this host has 10.9.0.1"),
        ({"version_compatible": True}, gpu_host(release="11.0.0.1"), "this host has 11.0.0.1"),
        ({"version_compatible": True}, gpu_host(release="10.14.1.2"), "needs its own release's lean runtime"),
        ({"runtime": "tensorrt-rtx"}, gpu_host(H100), r"does not support NVIDIA H100, which is SM 90.*gpu,tensorrt"),
        ({"system": "windows-x86_64"}, gpu_host(), "built for windows-x86_64"),
        ({"plugins": ("libmine.so",)}, gpu_host(), "libmine.so.*only when named"),
        ({"runtime": "tensorrt-rtx"}, gpu_host(), "onnxruntime-ep-nv-tensorrt-rtx"),
    ],
)
def test_an_engine_whose_needs_are_not_met_is_never_opened(tiny, needs, host, reason):
    manifest = with_gpu_variants(tiny, engine=ON_A10, **needs)
    assert order(select(manifest, machine=host))[0] == "onnx@cuda"
    with pytest.raises(DeviceError, match=reason):
        select(manifest, variant="engine-fp16", machine=host)
    assert placements_here(manifest, manifest.variants["engine-fp16"], host)[0] == []


@pytest.mark.parametrize(
    ("needs", "host"),
    [({"hardware_compatible": True}, gpu_host(H100)), ({"version_compatible": True}, gpu_host())],
)
def test_a_compatible_engine_fits_later_hosts(tiny, needs, host):
    assert order(select(with_gpu_variants(tiny, engine=ON_A10, **needs), machine=host))[0] == "engine-fp16@tensorrt"


def test_plugins_are_the_ones_that_the_caller_names(tiny, tmp_path):
    (library := tmp_path / "libmine.so").touch()
    manifest = with_gpu_variants(tiny, engine=ON_A10, plugins=("libmine.so",))
    target = target_of(select(manifest, plugins=[library], machine=gpu_host()).choices[0])
    assert target.plugins == (str(library),)
    assert target.providers[0][1]["trt_extra_plugin_lib_paths"] == str(library)
    with pytest.raises(InputError, match="no plugin library"):
        select(manifest, plugins=[tmp_path / "absent.so"], machine=gpu_host())


def test_a_narrow_engine_replays_only_samples_within_its_profile(tiny):
    manifest = with_gpu_variants(tiny, engine=ON_A10, profile={"batch": Axis(min=10, opt=12, max=16)})
    choice = select(manifest, machine=gpu_host()).choices[0]
    golden = golden_to_replay(manifest.graphs[MAIN], manifest.variants[choice.variant].parts[MAIN])
    assert [entry.shape for entry in golden] == ["batch=16"]
    assert target_of(choice).limits == {"x": ((10, 8), (16, 8))}


@pytest.mark.parametrize(("megabytes", "kept"), [((1, 15, 40), 2), ((30, 40, 900), 2), ((30, 40, 50), 3)])
def test_a_sample_far_heavier_than_the_others_is_not_replayed(tiny, megabytes, kept):
    graph, part = tiny.graphs[MAIN], tiny.variants["onnx"].parts[MAIN]
    entry = golden_to_replay(graph, part)[0]
    golden = tuple(entry.replace(file=entry.file.replace(size=size * 2**20)) for size in megabytes)
    assert golden_to_replay(graph.replace(golden=golden), part) == golden[:kept]


@pytest.mark.parametrize(
    ("provider", "prefix", "cache"),
    [(TENSORRT, "trt", "trt_engine_cache_path"), (TENSORRT_RTX, "nv", "nv_runtime_cache_path")],
)
def test_tensorrt_builds_from_the_onnx_where_no_engine_fits(tiny, tmp_path, provider, prefix, cache):
    host = machine(provider, gpus=(Gpu("NVIDIA L4", 89),))
    (choice,) = select(with_gpu_variants(tiny, engine=ON_A10), device="tensorrt", machine=host).choices
    options = target_of(choice).providers[0][1]
    assert (choice.variant, target_of(choice).provider) == ("onnx", provider)
    assert [options[f"{prefix}_profile_{bound}_shapes"] for bound in ("min", "opt", "max")] == [
        "x:1x8",
        "x:4x8",
        "x:16x8",
    ]
    assert options[cache].startswith(str(tmp_path / "ortship-cache"))
    other_weights = select(write_bundle(tmp_path / "other", seed=1), device="tensorrt", machine=host).choices[0]
    assert target_of(other_weights).providers[0][1][cache] != options[cache]


@pytest.mark.parametrize(
    ("asked", "host", "cause"),
    [
        ({"device": "cuda"}, machine(), "onnxruntime-gpu"),
        ({"device": "cuda"}, machine(CUDA), "no NVIDIA GPU"),
        ({"device": "cuda:2"}, gpu_host(A10, A10), "no GPU 2"),
        ({"device": "coreml"}, machine(), "macOS"),
        ({"providers": [CUDA, CPU]}, machine(CUDA), "no NVIDIA GPU"),
        ({"providers": ["CudaProvider"]}, machine(), "spelling"),
    ],
)
def test_a_device_that_cannot_open_raises_with_the_likely_cause(tiny, asked, host, cause):
    with pytest.raises(DeviceError, match=cause):
        select(tiny, machine=host, **asked)


def test_a_callers_providers_are_kept(tiny):
    (choice,) = select(
        tiny, providers=[(CUDA, {"device_id": 1, "gpu_mem_limit": 9})], machine=gpu_host(A10, A10)
    ).choices
    assert target_of(choice).label == "cuda:1"
    assert [(name, options["gpu_mem_limit"]) for name, options in target_of(choice).providers] == [(CUDA, "9")]
    with pytest.raises(InputError, match="not both"):
        select(tiny, device="cpu", providers=[CPU])


def test_cpu_int8_by_name_stays_on_the_cpu(tiny):
    assert order(select(tiny, variant="int8", machine=gpu_host())) == ["int8@cpu"]
    with pytest.raises(GateError, match="engine-int8"):
        select(tiny, variant="int8", device="cuda", machine=gpu_host())


def test_a_failed_or_unknown_variant_is_refused(tmp_path):
    manifest = write_bundle(tmp_path, broken=["int8"])
    assert order(select(manifest, machine=machine())) == ["onnx@cpu"]
    with pytest.raises(GateError, match="int8 failed"):
        select(manifest, variant="int8")
    for name in ("int4", "checkpoint"):
        with pytest.raises(InputError, match="has: onnx, int8"):
            select(manifest, variant=name)


@pytest.mark.parametrize(("ms", "first"), [(1, "int8@openvino"), (3, "int8@cpu")])
def test_auto_takes_openvino_only_where_it_was_faster(tiny, ms, first):
    manifest = with_evidence(tiny, "int8", evidence(CPU, ms=2), evidence(OPENVINO, ms=ms))
    assert order(select(manifest, machine=machine(OPENVINO)))[0] == first
    assert order(select(manifest, device="cpu", machine=machine(OPENVINO)))[0] == "int8@cpu"


_GPU_PROVIDERS = [TENSORRT, TENSORRT_RTX, CUDA, DML, WEBGPU]
_measured = st.lists(
    st.builds(
        evidence, st.sampled_from(_GPU_PROVIDERS), st.sampled_from(["passed", "failed"]), st.sampled_from([A10, H100])
    ),
    max_size=3,
)


@given(
    providers=st.sets(st.sampled_from(_GPU_PROVIDERS)),
    gpus=st.lists(st.sampled_from([A10, H100]), max_size=2),
    device=st.sampled_from(["auto", "auto", "cuda", "tensorrt", "dml", "webgpu"]),
    fp16=_measured,
    engine=_measured,
)
def test_nothing_but_onnx_is_chosen_for_a_gpu_without_a_pass_on_it(tiny, providers, gpus, device, fp16, engine):
    manifest = with_gpu_variants(tiny, fp16=fp16, engine=tuple(engine))
    with contextlib.suppress(*([] if device == "auto" else [DeviceError])):
        for choice in select(manifest, device=device, machine=machine(*providers, gpus=tuple(gpus))).choices:
            provider, variant = target_of(choice).provider, manifest.variants[choice.variant]
            assert device == "auto" or target_of(choice).label.startswith(device)
            passed_on = {item.provider for item in variant.evidence if item.status == "passed"}
            assert choice.variant == "onnx" or provider in passed_on
