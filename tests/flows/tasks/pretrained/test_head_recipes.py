"""The recipes of models with a trained head against their libraries, on tiny local models, before any export."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import flows
from flows.tasks.pretrained.library import running
from flows.tasks.pretrained.pictures import generated_picture
from registry.errors import InputError
from registry.tasks import tag
from registry.tasks.tokenizer import load_tokenizer
from tests.support.encoders import (
    AWKWARD,
    VOCABULARY,
    edit_json,
    encode_with_torch,
    write_architecture,
    write_encoder,
    write_json,
)
from tests.support.heads import (
    TAGS,
    assert_same_answers,
    metric_of,
    predict_with_torch,
    runner_of,
    write_image_head,
    write_text_head,
)

pytestmark = pytest.mark.slow

TEXTS = [*AWKWARD[:6], "the cat and a dog " * 40]
PAIRS = [*itertools.pairwise(TEXTS), ("", ""), ("cat", ""), (TEXTS[-1], "dog " * 9000)]


def pipeline(name, folder):
    loaded = transformers.pipeline(name, str(folder), device="cpu")
    if loaded.tokenizer:
        loaded.tokenizer.model_max_length = 62 if loaded.model.config.model_type in ("xlm-roberta", "mpnet") else 64
    return loaded


@pytest.mark.parametrize(("architecture", "resaved"), [("bert", False), ("xlm-roberta", True)])
def test_a_reranker_scores_as_a_cross_encoder_does(tmp_path, architecture, resaved):
    folder = write_text_head(tmp_path / "model", 1, architecture=architecture)
    if resaved:
        CrossEncoder(str(folder), activation_fn=torch.nn.Tanh(), max_length=31).save(str(tmp_path / "saved"))
        folder = tmp_path / "saved"
    recipe = flows.pretrained(folder)
    assert recipe.task.name == "rerank"
    expected = CrossEncoder(str(folder), device="cpu").predict(PAIRS)
    np.testing.assert_allclose(predict_with_torch(recipe, PAIRS, truncate=True), expected, atol=1e-5)
    with pytest.raises(InputError, match=r"trained head.*export-model.*rerank"):
        flows.pretrained(folder, "embed", keep_head=True)


@pytest.mark.parametrize(
    ("architecture", "labels", "problem_type"),
    [
        ("distilbert", ["a", "b", "c"], "multi_label_classification"),
        ("bert", ["entailment", "neutral", "contradiction"], None),
        ("mpnet", 1, "regression"),
        ("llama", ["toxic"], None),
    ],
)
def test_a_classifier_answers_as_the_pipeline_does(tmp_path, architecture, labels, problem_type):
    write_text_head(tmp_path, labels, architecture=architecture, problem_type=problem_type)
    recipe, reference = flows.pretrained(tmp_path), pipeline("text-classification", tmp_path)
    assert (recipe.task.name, recipe.task.options["pairs"]) == ("classify", architecture == "bert")
    pairs = [{"text": first, "text_pair": second} for first, second in PAIRS[3:]]
    for items, options in ((TEXTS, {}), (pairs, {"top_k": None}), (TEXTS[2], {}), (TEXTS[2], {"top_k": 2})):
        assert_same_answers(
            predict_with_torch(recipe, items, truncate=True, **options), reference(items, truncation=True, **options)
        )


@pytest.mark.parametrize(("architecture", "side"), [("bert", "left"), ("xlm-roberta", "right")])
def test_a_tagger_gives_whole_words_as_the_pipeline_does(tmp_path, architecture, side):
    write_text_head(tmp_path, TAGS, architecture=architecture, kind="Token")
    edit_json(tmp_path / "tokenizer_config.json", truncation_side=side)
    texts = ["", "The Cat", "Okafor and the dog of Naxos", "Maria is in Munich with 12 cats", "a " * 400]
    recipe = flows.pretrained(tmp_path)
    found = predict_with_torch(recipe, texts, truncate=True)
    assert sum(map(len, found)) > 5
    for text, entities in zip(texts, found, strict=True):
        assert all(f" {entity['word']} " == f" {text} "[entity["start"] : entity["end"] + 2] for entity in entities[:5])
    if architecture == "bert":  # The pipeline knows no other tokenizer's words.
        assert_same_answers(found, pipeline("token-classification", tmp_path)(texts, aggregation_strategy="first"))

    runner = runner_of(recipe, running(recipe.module))
    for text, words in (("Okafor, the Naxos cat.", 6), ("東京の猫", 4)):
        [served] = tag.answer(runner, [text])
        feeds = tag.PREPROCESSING.feeds(runner, text)
        [gated] = tag.answers_in(runner.options, feeds, runner.run(feeds))
        assert len(served.scores) == words and not any("#" in entity["word"] for entity in served.entities)
        if text.isascii():
            np.testing.assert_array_equal(gated.scores, served.scores)


@pytest.mark.parametrize(
    ("architecture", "side", "one_row"),
    [
        ("bert", "right", False),
        ("bert", "left", True),
        ("convbert", "right", True),
        ("xlnet", "left", False),
        ("bart", "right", True),
    ],
)
def test_an_answer_does_not_depend_on_the_rest_of_the_list(tmp_path, architecture, side, one_row):
    write_text_head(tmp_path, 3)
    edit_json(tmp_path / "tokenizer_config.json", padding_side=side, model_input_names=["input_ids", "attention_mask"])
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    own = {
        "bart": {
            "decoder_layers": 1,
            "decoder_attention_heads": 2,
            "eos_token_id": VOCABULARY.index("[SEP]"),
            "init_std": 0.2,
        },
        "xlnet": {"d_head": 16},
    }
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(VOCABULARY), pad_token_id=0, num_labels=3, **sizes, **own.get(architecture, {})
    )
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    recipe = flows.pretrained(tmp_path, max_length=48)
    assert recipe.task.text.options["one_row"] is one_row
    assert max(len(sample["input_ids"]) for sample in recipe.evaluation) == recipe.ranges["batch"][-1]
    items = ["cat", "the cat", "a dog [SEP] cat", ("a cat", "a dog"), "the cat and a dog"]
    expected = [predict_with_torch(recipe, [item], top_k=None)[0] for item in items]
    assert_same_answers(predict_with_torch(recipe, items, top_k=None), expected)
    stated = json.loads(recipe.files["tokenizer/tokenizer_config.json"])
    assert (stated["model_max_length"], stated["padding_side"]) == (48, side)


def test_a_tagger_with_end_marks_left_padding_and_long_evaluation_texts(tmp_path):
    write_text_head(tmp_path / "m", ["O", "B-A", "I-A", "E-A", "S-A"], architecture="llama", kind="Token")
    edit_json(tmp_path / "m" / "tokenizer_config.json", padding_side="left")
    (tmp_path / "eval.txt").write_text("\n".join(["the cat and a dog " * 40, "a dog", "the cat"]))
    recipe = flows.pretrained(tmp_path / "m", evaluation=tmp_path / "eval.txt")
    assert recipe.task.text.options == {"pad_left": True, "one_row": False}
    assert metric_of(recipe, running(recipe.module)) == {"entity_f1": 100}
    texts = ["the cat", "the cat and a dog", "a dog and", TEXTS[-1]]
    found = predict_with_torch(recipe, texts)
    assert_same_answers(found, [predict_with_torch(recipe, text) for text in texts])
    assert found[-1][-1]["end"] > len(TEXTS[-1]) - 40


@pytest.mark.parametrize("task", ["classify", "rerank", "tag"])
def test_a_few_long_rows_do_not_stop_a_recipe_or_its_metric(tmp_path, task):
    labels = {"classify": ["bad", "good"], "rerank": 1, "tag": TAGS}[task]
    folder = write_text_head(tmp_path / "model", labels, kind="Token" if task == "tag" else "Sequence")
    rows = []
    for index, text in enumerate(["the cat", "a dog", "an owl", "東京の猫 " * 2000, "a cat" + " " * 2**18 + "dog"]):
        more = {"classify": {"label": index % 2}, "rerank": {"text2": text, "score": index}, "tag": {}}[task]
        rows.append(json.dumps({"text1" if task == "rerank" else "text": text, **more}))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    recipe = flows.pretrained(folder, calibration=tmp_path / "rows.jsonl", evaluation=tmp_path / "rows.jsonl")
    assert (recipe.task.name, len(recipe.task.examples)) == (task, 5)
    [score] = metric_of(recipe, running(recipe.module)).values()
    assert -100 <= score <= 100


def test_the_stored_settings_make_transformers_tokenize_as_was_measured(tmp_path):
    write_encoder(tmp_path / "m", cased=True, max_length=20)
    edit_json(tmp_path / "m" / "sentence_bert_config.json", do_lower_case=True)
    recipe, text = flows.pretrained(tmp_path / "m"), "The CAT café " * 20
    for path, data in recipe.files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(data)
    other = transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert [other(text, truncation=True)["input_ids"]] == load_tokenizer(tmp_path, recipe.task.text).encode([text])


@pytest.mark.parametrize("architecture", ["resnet", "vit"])
def test_every_kind_of_picture_gives_what_the_pipeline_gives(tmp_path, architecture):
    folder, picture = write_image_head(tmp_path / "model", architecture), generated_picture(7, (90, 41))
    paths = []
    for mode, suffix, turn in (
        ("L", "png", 1),
        ("RGBA", "png", 1),
        ("CMYK", "jpg", 1),
        ("RGB", "jpg", 8),
        ("1", "tif", 1),
    ):
        exif = Image.Exif()
        exif[0x0112] = turn
        image = picture.convert(mode)
        if mode == "RGBA":
            image.putalpha(picture.convert("L"))
        paths.append(str(tmp_path / f"{mode}.{suffix}"))
        image.save(paths[-1], exif=exif)
    recipe = flows.pretrained(folder)
    assert_same_answers(predict_with_torch(recipe, paths), pipeline("image-classification", folder)(paths))


def test_pictures_are_split_apart_and_classes_come_from_folders(tmp_path):
    folder = write_image_head(tmp_path / "model")
    for index, name in enumerate(["own"] * 6 + ["eval/Cat", "eval/puppy", "eval/2"]):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40), (index * 20, 0, 0)).save(tmp_path / name / f"{index}.PNG")
    (tmp_path / "own" / "._0.PNG").write_bytes(b"not a picture")
    (tmp_path / "own" / "copy.png").write_bytes((tmp_path / "eval/Cat/6.PNG").read_bytes())
    recipe = flows.pretrained(folder, calibration=tmp_path / "own", evaluation=tmp_path / "eval")
    sets = [recipe.calibration, recipe.search, recipe.evaluation]
    reds = [{int(row[0, 0, 0]) for sample in samples for row in sample["pixels"]} for samples in sets]
    assert sorted(itertools.chain(*reds)) == [0, 20, 40, 60, 80, 100]
    assert "crops of only 6 pictures" in recipe.provenance.notes[0]

    def run(feeds):
        return {"logits": np.eye(3, dtype=np.float32)[np.minimum(feeds["pixels"][:, 0, 0, 0] // 20 - 6, 1)]}

    assert metric_of(recipe, run) == {"accuracy": pytest.approx(200 / 3)}
    (tmp_path / "eval/2").rename(tmp_path / "eval/fox")
    with pytest.raises(InputError, match="fox names none of the model's labels"):
        flows.pretrained(folder, evaluation=tmp_path / "eval")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": 32}),
        ("EfficientNet", {"size": 32, "rescale_offset": True, "image_std": [0.47, 0.48, 0.49]}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": 32}),
    ],
)
def test_a_familys_own_preprocessing_is_reproduced(tmp_path, family, settings):
    write_image_head(tmp_path, "vit")
    getattr(transformers, f"{family}ImageProcessorPil")(**settings).save_pretrained(tmp_path)
    pictures = [generated_picture(7, (90, 41)), generated_picture(8, (33, 70))]
    expected = pipeline("image-classification", tmp_path)(pictures)
    assert_same_answers(predict_with_torch(flows.pretrained(tmp_path), pictures), expected)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"size": 24, "do_pad": True, "pad_size": 32}, "does more than resize, crop and normalize"),
        ({"image_mean": [0.5], "image_std": [0.5]}, "takes no RGB picture"),
    ],
)
def test_preprocessing_that_is_not_reproduced_is_refused(tmp_path, settings, cause):
    write_image_head(tmp_path, "vit", **settings)
    with pytest.raises(InputError, match=cause):
        flows.pretrained(tmp_path)


def test_a_timm_model_is_sent_to_a_recipe_and_not_to_an_install(tmp_path):
    write_image_head(tmp_path)
    write_json(tmp_path / "config.json", {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {}})
    with pytest.raises(InputError, match=r"a timm model.*export-module"):
        flows.pretrained(tmp_path)


def test_without_user_text_none_of_it_is_in_what_is_stored(tmp_path):
    folder = write_text_head(tmp_path / "model", 1)
    (tmp_path / "own.csv").write_text("query,document\n" + "".join(f"東京 {n},the cat {n}\n" for n in range(400)))
    recipe = flows.pretrained(folder, calibration=tmp_path / "own.csv")
    private = recipe.without_user_text()

    def rows(samples):
        return {tuple(row[row > 0]) for sample in samples for row in sample["input_ids"]}

    assert "東京 1" in f"{recipe.task}" and "the cat 1" not in f"{private.task}{private.provenance}"
    assert len(rows(recipe.evaluation) & rows(private.evaluation)) < 5  # the empty pair, and single characters


def test_a_head_is_dropped_only_on_request_and_never_made_up(tmp_path):
    folder = write_text_head(tmp_path / "tagger", TAGS, kind="Token")
    with pytest.raises(InputError, match=r"BertForTokenClassification.*trained head.*as the task tag"):
        flows.pretrained(folder, "embed", keep_head=True)
    assert any("left out: classifier" in note for note in flows.pretrained(folder, "embed").provenance.notes)
    plain = write_encoder(tmp_path / "plain", pooling=None, layers=1)
    with pytest.raises(InputError, match="no trained head for this task"):
        flows.pretrained(plain, "classify")
    with pytest.raises(InputError, match="There is no task 'ner'"):
        flows.pretrained(plain, "ner")
    weights = {name: weight.clone() for name, weight in load_file(plain / "model.safetensors").items()}
    for head in ("linear.weight", "head.weight", "cls.0.weight"):
        save_file(weights | {head: torch.ones(8, 32)}, plain / "model.safetensors", {"format": "pt"})
        with pytest.raises(InputError, match=rf"trained head \({head}\).*export-module"):
            flows.pretrained(plain)


def test_a_head_that_predicts_tokens_is_left_out_with_a_note(tmp_path):
    folder = write_encoder(tmp_path, pooling=None, layers=1)
    transformers.BertForPreTraining(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    assert any("left out: cls" in note for note in flows.pretrained(folder, "embed", keep_head=True).provenance.notes)


def test_nomic_bert_is_loaded_by_transformers_own_class_despite_its_auto_map(tmp_path):
    folder = write_encoder(tmp_path, layers=1)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.NomicBertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=64, **sizes)
    transformers.NomicBertModel(config).save_pretrained(folder)
    auto_map = {
        "AutoConfig": "nomic-ai/nomic-bert-2048--configuration_hf_nomic_bert.NomicBertConfig",
        "AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel",
        "AutoModelForMaskedLM": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertForPreTraining",
    }
    edit_json(folder / "config.json", auto_map=auto_map)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(encode_with_torch(flows.pretrained(folder), TEXTS), expected, atol=1e-5)


def test_a_plain_causal_model_with_an_auto_map_pools_its_last_token(tmp_path):
    folder = write_architecture(tmp_path / "base", "llama")
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "causal")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "causal")
    edit_json(tmp_path / "causal" / "config.json", auto_map={"AutoModel": "org/code--modeling_llama.LlamaModel"})
    recipe = flows.pretrained(tmp_path / "causal", "embed", keep_head=True)
    assert recipe.provenance.parameters["pooling"] == "lasttoken"
    assert any("code of its own" in note for note in recipe.provenance.notes)
    expected = SentenceTransformer(str(tmp_path / "causal"), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(encode_with_torch(recipe, TEXTS), expected, atol=1e-5)
