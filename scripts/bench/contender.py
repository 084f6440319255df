"""One way to encode text, in its own environment. `peers.py` starts it and sends it one command a line.

    python contender.py NAME SETTINGS_JSON

Each peer is set up as its own documentation says, and is given the same number of threads.
"""

import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

Encode = Callable[[list[str]], Any]


def ortship(settings: SimpleNamespace, folder: Path, variant: str | None = None) -> Encode:
    import registry

    model = registry.load(settings.bundle, device="cpu", variant=variant, threads=settings.threads)
    return registry.Encoder(model).encode


def sentence_transformer(settings: SimpleNamespace, source: object, **options: Any) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(settings.threads)
    return SentenceTransformer(str(source), device="cpu", **options)


def session_options(settings: SimpleNamespace) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    return options


def st_torch(settings: SimpleNamespace, folder: Path) -> Encode:
    return sentence_transformer(settings, settings.model).encode


def st_onnx(settings: SimpleNamespace, folder: Path) -> Encode:
    from sentence_transformers import export_dynamic_quantized_onnx_model

    kind = "arm64" if platform.machine() in ("arm64", "aarch64") else "avx512_vnni" if settings.vnni else "avx2"
    if not (folder / "onnx" / "model_int8.onnx").exists():
        model = sentence_transformer(settings, settings.model, backend="onnx", model_kwargs={"export": True})
        model.save_pretrained(str(folder))
        export_dynamic_quantized_onnx_model(model, kind, str(folder), file_suffix="int8")
    options = {"file_name": "onnx/model_int8.onnx", "session_options": session_options(settings)}
    return sentence_transformer(settings, folder, backend="onnx", model_kwargs=options).encode


def st_openvino(settings: SimpleNamespace, folder: Path) -> Encode:
    from optimum.intel import OVQuantizationConfig
    from sentence_transformers import export_static_quantized_openvino_model

    name = "openvino/openvino_model_qint8_quantized.xml"
    if not (folder / name).exists():
        model = sentence_transformer(settings, settings.model, backend="openvino", model_kwargs={"export": True})
        model.save_pretrained(str(folder))
        (data := folder / "sentences").mkdir(exist_ok=True)
        lines = (json.dumps({"text": text}) for text in json.loads(Path(settings.calibration).read_bytes()))
        (data / "train.jsonl").write_text("\n".join(lines))
        dataset = str(data), "default", "train", "text"
        export_static_quantized_openvino_model(model, OVQuantizationConfig(), str(folder), *dataset)
    options = {"file_name": name, "ov_config": {"INFERENCE_NUM_THREADS": settings.threads}}
    return sentence_transformer(settings, folder, backend="openvino", model_kwargs=options).encode


def olive(settings: SimpleNamespace, folder: Path) -> Encode:
    """Olive makes a model and leaves serving to its user: this loop sorts and batches as sentence-transformers does."""
    import onnxruntime
    from olive.workflows import run
    from transformers import AutoTokenizer

    if not any(folder.glob("output/**/*.onnx")):
        passes = {"quantize": {"type": "OnnxDynamicQuantization"}}
        source = {"type": "ONNXModel", "model_path": str(folder.with_name("st-onnx") / "onnx" / "model.onnx")}
        folders = {"output_dir": str(folder / "output"), "cache_dir": str(folder / "cache")}
        run({"input_model": source, "passes": passes, **folders})
    session = onnxruntime.InferenceSession(next(folder.glob("output/**/*.onnx")), session_options(settings))
    tokenizer = AutoTokenizer.from_pretrained(settings.model)

    def encode(texts: list[str]) -> Any:
        order, vectors = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), 32):
            batch = [texts[index] for index in order[start : start + 32]]
            feeds = tokenizer(batch, padding=True, truncation=True, max_length=settings.max_length, return_tensors="np")
            mask = feeds["attention_mask"]
            tokens = session.run(None, {spec.name: feeds.get(spec.name, mask * 0) for spec in session.get_inputs()})[0]
            vectors.append(np.einsum("bld,bl->bd", tokens, (mask / mask.sum(1, keepdims=True)).astype(np.float32)))
        return np.concatenate(vectors)[np.argsort(order)]

    return encode


def fastembed(settings: SimpleNamespace, folder: Path) -> Encode:
    """On sentence-transformers' fp32 export, so that any model can be compared and all have the same weights."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    export = folder.with_name("st-onnx")
    width = json.loads((export / "config.json").read_bytes())["hidden_size"]
    TextEmbedding.add_custom_model("local", PoolingType.MEAN, True, ModelSource(hf=settings.model), width)
    model = TextEmbedding("local", str(folder), settings.threads, specific_model_path=str(export))
    return lambda texts: np.stack(list(model.embed(texts)))


CONTENDERS: dict[str, tuple[Callable[[SimpleNamespace, Path], Encode], list[str]]] = {
    "ortship": (ortship, ["onnxruntime"]),
    "ortship-fp32": (lambda settings, folder: ortship(settings, folder, "onnx"), ["onnxruntime"]),
    "st-torch": (st_torch, ["sentence-transformers", "torch"]),
    "st-onnx": (st_onnx, ["sentence-transformers", "onnxruntime"]),
    "st-openvino": (st_openvino, ["sentence-transformers", "openvino"]),
    "olive": (olive, ["olive-ai", "onnxruntime"]),
    "fastembed": (fastembed, ["fastembed", "onnxruntime"]),
}


def seconds_for(encode: Encode, texts: list[str]) -> float:
    start = time.perf_counter()
    encode(texts)
    return time.perf_counter() - start


def main(name: str, settings: SimpleNamespace) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the libraries print goes to the log
    (folder := Path(settings.folder, name)).mkdir(parents=True, exist_ok=True)
    start, packages = CONTENDERS[name]
    encode, texts = start(settings, folder), json.loads(Path(settings.texts).read_bytes())
    np.save(folder / "vectors.npy", encode(texts))  # also the warm-up
    print(json.dumps(", ".join(f"{package} {metadata.version(package)}" for package in packages)), file=answers)
    for command in sys.stdin:
        if command.strip() == "all":
            print(len(texts) / seconds_for(encode, texts), file=answers)
        else:
            spread = texts[int(command) :: max(len(texts) // 20, 1)] or texts
            print(1000 * statistics.median(seconds_for(encode, [text]) for text in spread), file=answers)


if __name__ == "__main__":
    main(sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2])))
