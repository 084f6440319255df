"""Tiny encoders with random weights, saved as transformers and sentence-transformers save them."""

import json
import string

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["the", "an", "of", "and", "to", "in", "is", "on", "for", "with", "cat", "dog", "##ing", "##ed", "##er"]
CHARACTERS = string.ascii_letters + string.digits + "".join(map(chr, range(0x3041, 0x3097))) + "東京猫犬日本語"
VOCABULARY = [*SPECIALS, *WORDS, *string.punctuation, *CHARACTERS, *(f"##{character}" for character in CHARACTERS)]
WIDTH = 32
POOLING_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "lasttoken": "lasttoken"}


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def write_encoder(folder, *, seed=0, pooling="mean", normalize=True, max_length=48, cased=False, layers=2):
    """A BERT with its tokenizer in `folder`, which is returned. `pooling=None` gives a plain transformers model."""
    import torch
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=64, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.BertModel(config).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=not cased).save_pretrained(folder)
    if pooling is not None:
        write_modules(folder, pooling=pooling, normalize=normalize, max_length=max_length)
    return folder


def write_modules(folder, *, pooling="mean", normalize=True, max_length=48):
    """The files of sentence-transformers 2, which most models on the hub have."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *([("2_Normalize", "Normalize")] if normalize else [])]
    write_json(
        folder / "modules.json",
        [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
    )
    flags = {f"pooling_mode_{flag}": mode == pooling for mode, flag in POOLING_FLAGS.items()}
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": WIDTH, **flags})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False})
