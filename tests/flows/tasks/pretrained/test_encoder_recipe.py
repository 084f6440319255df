"""The recipe against sentence-transformers itself, on tiny local models, before any export."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from flows import pretrained
from registry.errors import ExportError, InputError
from registry.tasks.limits import REDUCED
from registry.tasks.table import TASKS
from tests.support.encoders import (
    AWKWARD,
    WIDTH,
    edit_json,
    encode_with_torch,
    write_architecture,
    write_encoder,
    write_json,
    write_mecab_encoder,
)

pytestmark = pytest.mark.slow

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("tiny-bert"), cased=True, layers=1)


@pytest.fixture
def folder(template, tmp_path):
    return shutil.copytree(template, tmp_path / "model")


def assert_matches(folder, reference=None, **prompting):
    reference = reference or SentenceTransformer(str(folder), device="cpu").float()
    actual = encode_with_torch(pretrained(folder), AWKWARD, **prompting)
    np.testing.assert_allclose(actual, reference.encode(AWKWARD, **prompting), atol=1e-5)


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken", None])
def test_the_older_layout_and_a_plain_model(tmp_path, pooling):
    assert_matches(write_encoder(tmp_path, pooling=pooling, normalize=pooling == "cls", max_length=20, layers=1))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_newer_layout_with_every_module_and_prompts(folder, tmp_path, include_prompt):
    parts = [
        modules.Transformer(str(folder), max_seq_length=30),
        modules.Pooling(WIDTH, POOLINGS, include_prompt=include_prompt),
        modules.Dense(6 * WIDTH, 24, use_residual=True),
        modules.Dropout(),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.GELU()),
        modules.LayerNorm(16),
        modules.Normalize(),
    ]
    prompts = {"query": "query: ", "document": "in the text: "}
    model = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="query", truncate_dim=12)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    reference, recipe = SentenceTransformer(str(tmp_path / "saved"), device="cpu"), pretrained(tmp_path / "saved")
    for prompting in ({}, {"prompt_name": "document"}, {"prompt": ""}, {"prompt": "the cat "}):
        expected = reference.encode(AWKWARD, **prompting)
        np.testing.assert_allclose(encode_with_torch(recipe, AWKWARD, **prompting), expected, atol=1e-5)


def test_a_model_is_matryoshka_only_if_its_card_or_config_says_so(folder):
    assert pretrained(folder).task.options == {}
    (folder / "README.md").write_text("---\ntags:\n- loss:MatryoshkaLoss\n---\n")
    assert pretrained(folder).task.options == {"matryoshka": True}
    edit_json(folder / "config.json", is_matryoshka=False)
    assert pretrained(folder).task.options == {}


@pytest.mark.parametrize("architecture", ["mpnet", "xlm-roberta", "distilbert", "t5", "llama"])
def test_other_architectures(tmp_path, architecture):
    assert_matches(write_architecture(tmp_path, architecture))


def test_lower_casing_and_truncation_from_the_left(folder):
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    assert_matches(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"mecab_kwargs": {"mecab_dic": "ipadic"}},
        {"do_lower_case": True},
        {"subword_tokenizer_type": "character"},
    ],
)
def test_japanese_bert_tokenizes_with_mecab(tmp_path, settings):
    assert not (write_mecab_encoder(tmp_path, **settings) / "tokenizer.json").exists()
    assert_matches(tmp_path)


def test_bf16_and_pickled_weights_load_as_fp32(folder):
    state = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin")
    edit_json(folder / "config.json", dtype="bfloat16")
    assert {parameter.dtype for parameter in pretrained(folder).module.parameters()} == {torch.float32}
    assert_matches(folder)


def test_a_model_saved_with_a_task_head_and_no_pooler(folder):
    transformers.BertForMaskedLM(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    assert_matches(folder)


def test_the_length_limit_is_the_models_own_unless_stated(folder, tmp_path):
    assert pretrained(folder).ranges["length"][::2] == (2, 48)
    assert pretrained(folder, max_length=64).task.text.max_length == 64
    for length, message in ((65, "more than the 64 positions"), (2, "no room for text")):
        with pytest.raises(InputError, match=message):
            pretrained(folder, max_length=length)
    roberta = write_architecture(tmp_path / "roberta", "xlm-roberta")
    (roberta / "sentence_bert_config.json").unlink()
    assert pretrained(roberta).task.text.max_length == 62  # its positions start after the padding id
    t5 = write_architecture(tmp_path / "t5", "t5")
    (t5 / "sentence_bert_config.json").unlink()
    with pytest.raises(InputError, match=r"no length limit.*--max-length"):
        pretrained(t5)
    edit_json(t5 / "sentence_bert_config.json", max_seq_length=32768)
    with pytest.raises(InputError, match=r"32768 tokens.*--max-length"):
        pretrained(t5)


def rows(samples):
    return [
        tuple(ids[mask > 0])
        for sample in samples
        for ids, mask in zip(sample["input_ids"], sample["attention_mask"], strict=True)
    ]


@pytest.mark.parametrize("count", [0, 1, 3, 64, 400])
def test_the_sets_are_disjoint_and_the_evaluation_reaches_every_end(template, tmp_path, count):
    (tmp_path / "own.txt").write_text("".join(f"the cat {index}\n" * 2 for index in range(count)))
    recipe = pretrained(template, calibration=tmp_path / "own.txt" if count else None)
    sets = [set(rows(samples)) for samples in (recipe.calibration, recipe.search, recipe.evaluation)]
    assert len(set.union(*sets)) == sum(map(len, sets))
    assert min(map(len, sets)) >= 100
    assert not set(rows(recipe.samples)) & sets[2]
    batches, lengths = zip(*(sample["input_ids"].shape for sample in recipe.evaluation), strict=True)
    assert (min(batches), max(batches)) == recipe.ranges["batch"][::2]
    assert (min(lengths), max(lengths)) == recipe.ranges["length"][::2]
    assert min(sample["attention_mask"].mean() for sample in recipe.evaluation) < 0.7
    assert any("built-in" in note for note in recipe.provenance.notes) == (count < 300)
    assert recipe.provenance.report["calibration"]["sentences"] == 2 * count or not count


def test_long_documents_cost_a_bounded_number_of_tokens(tmp_path):
    model = write_architecture(tmp_path / "model", "t5")
    (tmp_path / "own.txt").write_text("".join(f"{index} " + "the cat " * 400 + "\n" for index in range(400)))
    recipe = pretrained(model, calibration=tmp_path / "own.txt", max_length=1000)
    sizes = [sample["input_ids"].size for sample in (*recipe.calibration, *recipe.search, *recipe.evaluation)]
    assert max(sizes) < 10_000
    assert sum(sizes) < 150_000


def test_a_transformer_in_a_subfolder(folder):
    (folder / "0_Transformer").mkdir()
    for path in [path for path in folder.iterdir() if path.is_file() and path.name != "modules.json"]:
        path.rename(folder / "0_Transformer" / path.name)
    first, *others = json.loads((folder / "modules.json").read_text())
    write_json(folder / "modules.json", [first | {"path": "0_Transformer"}, *others])
    assert_matches(folder)


def test_scored_pairs_gate_int8_and_are_never_calibrated_on(template, tmp_path):
    (tmp_path / "own.txt").write_text("".join(f"the cat {index}\n" for index in range(400)))
    (tmp_path / "pairs.csv").write_text("".join(f"the cat {index},the dog ran.,{index % 5}\n" for index in range(50)))
    recipe = pretrained(template, calibration=tmp_path / "own.txt", evaluation=tmp_path / "pairs.csv")
    assert len(recipe.task.examples) == 50
    assert TASKS["embed"].limits(recipe.task.options)[REDUCED].metric_drop == 0.5
    scored = transformers.AutoTokenizer.from_pretrained(template)([f"the cat {index}" for index in range(50)])
    assert not set(map(tuple, scored["input_ids"])) & set(rows([*recipe.calibration, *recipe.search]))


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def pickle_that_runs_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": RunsCode(folder / "ran")}, folder / "pytorch_model.bin")


def remote_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModel": "own.OwnModel"})


def add_module(kind, config=None, path="9_Extra"):
    def change(folder):
        listed = json.loads((folder / "modules.json").read_text())
        write_json(folder / "modules.json", [*listed, {"path": path, "type": kind}])
        write_json(folder / "9_Extra" / "config.json", config or {})

    return change


def edit(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def overwrite(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def remove(*names):
    return lambda folder: [(folder / name).unlink(missing_ok=True) for name in names]


def weights(change):
    return lambda folder: rewrite_weights(folder, lambda state: dict(change(*item) for item in state.items()))


DENSE = "sentence_transformers.models.Dense"
REFUSALS = {
    "missing: embeddings.*unexpected: wrapper": weights(lambda name, tensor: (f"wrapper.{name}", tensor)),
    "NaN": weights(lambda name, tensor: (name, tensor * np.nan)),
    "of another shape": edit("config.json", intermediate_size=48),
    "unexpected: encoder.layer.0": edit("config.json", num_hidden_layers=0),
    "cannot be loaded": overwrite("model.safetensors", b"\x40\0\0\0\0\0\0\0{"),
    "Git LFS pointer": overwrite("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"),
    "has no weights": remove("model.safetensors"),
    "has no config.json": remove("config.json"),
    "no tokenizer files": remove("tokenizer.json", "tokenizer_config.json", "vocab.txt"),
    "incomplete copy": remove("modules.json"),
    "what the Pooling module does is unknown": remove("1_Pooling/config.json"),
    "not valid JSON": overwrite("modules.json", b"[{"),
    "malformed": overwrite("modules.json", b"[1]"),
    "pickle": pickle_that_runs_code,
    "own.OwnModel": remote_code,
    "PEFT adapter": edit("adapter_config.json"),
    "sentence_transformers.models.LSTM": add_module("sentence_transformers.models.LSTM"),
    "mine.Normalize": add_module("mine.Normalize"),
    "outside the model's folder": add_module(DENSE, path="../other"),
    "activation mine.Swish": add_module(
        DENSE, {"in_features": 1, "out_features": 1, "activation_function": "mine.Swish"}
    ),
    "module_input_name": add_module(DENSE, {"module_input_name": "token_embeddings"}),
    "pooling mode 'attention'": edit("1_Pooling/config.json", pooling_mode="attention"),
    "SparseEncoder": edit("config_sentence_transformers.json", model_type="SparseEncoder"),
    "query_length": edit("sentence_bert_config.json", query_length=8),
    "sudachi": edit("tokenizer_config.json", word_tokenizer_type="sudachi"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_reproduced_is_refused_by_name(folder, message):
    REFUSALS[message](folder)
    with pytest.raises(InputError) as refusal:
        pretrained(folder)
    assert re.search(message, str(refusal.value).replace(str(folder), ""))
    assert not (folder / "ran").exists()


def test_a_serving_tokenizer_that_disagrees_is_refused(folder, monkeypatch):
    """Some tokenizer classes change the text in Python, which tokenizer.json does not record."""
    call = transformers.BertTokenizer.__call__

    def shouting(self, texts, **options):
        return call(self, [text.upper() for text in texts], **options)

    monkeypatch.setattr(transformers.BertTokenizer, "__call__", shouting)
    with pytest.raises(ExportError, match="disagrees with BertTokenizer on 'The kettle"):
        pretrained(folder)


def test_a_wrong_path_is_refused(folder):
    for model, message in (
        (folder / "absent", "not a folder"),
        (folder / "config.json", "is a file"),
        ("", "No model"),
    ):
        with pytest.raises(InputError, match=message):
            pretrained(str(model))


def test_no_local_path_travels_in_the_bundle(folder):
    edit_json(folder / "config.json", _name_or_path=str(folder))
    edit_json(folder / "tokenizer_config.json", special_tokens_map_file=str(folder / "map.json"))
    recipe = pretrained(folder)
    assert {"tokenizer/tokenizer.json", "tokenizer/config.json"} <= set(recipe.files)
    assert str(folder) not in f"{recipe.files}{recipe.provenance}"
