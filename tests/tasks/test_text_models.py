"""What the run keeps of a Hugging Face model gives what the library itself gives."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import sparkdl_sync as sds
from sparkdl_sync.columns.encoder import Loading
from sparkdl_sync.columns.text import TextColumn
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.text import model, packing, pretrained
from sparkdl_sync.storage import locate
from tests import inline, texts
from tests.support import train_locally, weights_of

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A fine film.", "", "Très ennuyeux, 猫 " * 20, *("so " * count + "good" for count in range(9))]
LONG = "the film was very good " * 130
LEFT = {"padding_side": "left"}
ENDS_WITH_ITS_PAD = {"template": "$A [CLS]", "pad_token": None, "eos_token": "[CLS]"}
# The architecture, and the options of its tokenizer and of its config.
PADDINGS = {
    "bert on the left": ("bert", LEFT, {}),
    "distilbert on the left": ("distilbert", LEFT, {}),
    "gpt2 on the left": ("gpt2", LEFT, {}),
    "xlnet on the left": ("xlnet", LEFT, {"d_head": 16, "d_inner": 64}),
    "xlnet on the right": ("xlnet", {}, {"d_head": 16, "d_inner": 64}),
    "llama with another pad id": ("llama", {}, {"pad_token_id": 1}),
    "llama with a negative pad id": ("llama", {}, {"pad_token_id": -1}),
    "roberta with another pad id": ("roberta", {}, {"pad_token_id": 1}),
    "gpt2 with no pad id": ("gpt2", {}, {"pad_token_id": None}),
    "gpt2 that ends with its pad": ("gpt2", ENDS_WITH_ITS_PAD, {"pad_token_id": 2}),
    "llama that ends with its pad": ("llama", ENDS_WITH_ITS_PAD | LEFT, {"pad_token_id": 2}),
}


def tokens_of(tokenizer, rows):
    column = TextColumn(name="text", source="text", stored="text", file="tokenizer")
    return column.encoder(Loading(torch.device("cpu"), {"tokenizer": tokenizer})).collate({"text": pa.array(rows)})


def classifier_of(name, folder, max_tokens=16):
    """Give the tokenizer that a run keeps, and the recipe's model."""
    kept = pretrained.tokenizer(name, max_tokens, locate(folder))
    return kept, model.build(pretrained.architecture(name, locate(folder)), kept, 2).eval()


def plain_tokens(name, text, **options):
    return {"input_ids": AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", **options).input_ids}


def as_sentence_model(folder, pooling="mean", **files):
    steps = [{"path": "", "type": "models.Transformer"}, {"path": "1_Pooling", "type": "models.Pooling"}]
    (folder / "1_Pooling").mkdir()
    for name, content in (files | {"modules": steps, "1_Pooling/config": {"pooling_mode": pooling}}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def embeddings_of(name, rows):
    embedded = sds.Pretrained(name).transform(pd.DataFrame({"text": rows}))
    return torch.tensor(np.stack(embedded.embedding)).float()


def test_the_kept_tokenizer_and_weights_are_the_hubs(tmp_path):
    folder = locate(tmp_path)
    tokenizer = pretrained.tokenizer(NAME, 16, folder)
    inputs = tokens_of(tokenizer, TEXTS)
    expected = AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, truncation=True, max_length=16)
    assert {name: tensor.tolist() for name, tensor in inputs.items()} == {name: expected[name] for name in inputs}

    pretrained.fetch_weights(NAME, folder / "weights")
    ours = model.build(pretrained.architecture(NAME, folder), tokenizer, 3).eval()
    model.load_encoder(ours, folder / "weights")
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(NAME)(**inputs).last_hidden_state
        torch.testing.assert_close(ours.base_model(**inputs).last_hidden_state, theirs)
        torch.testing.assert_close(model.forward(ours, inputs), ours(**inputs).logits)


def test_a_folder_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(UsageError, match=f"Could not read the model {tmp_path}"):
        pretrained.architecture(str(tmp_path), locate(tmp_path / "run"))


@pytest.mark.parametrize(("kind", "tokenizer", "config"), PADDINGS.values(), ids=PADDINGS)
@torch.no_grad()
def test_a_text_is_classified_as_the_library_classifies_it_alone(kind, tokenizer, config, tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModelForSequenceClassification, kind, tokenizer, **config)
    theirs = AutoModelForSequenceClassification.from_pretrained(name)
    rows = texts.REVIEWS[:12]
    expected = torch.cat([theirs(**plain_tokens(name, row)).logits for row in rows])

    kept, ours = classifier_of(name, tmp_path)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(torch.cat([model.forward(ours, tokens_of(kept, [row])) for row in rows]), expected)
    torch.testing.assert_close(model.forward(ours, tokens_of(kept, rows)), expected)
    torch.testing.assert_close(ours(**tokens_of(kept, rows)).logits, expected)  # As on a GPU.


@pytest.mark.parametrize("pad_id", [None, 0])
@torch.no_grad()
def test_a_decoder_is_told_that_its_end_token_pads(pad_id, tmp_path):
    name = texts.save_model(
        tmp_path / "model", AutoModelForSequenceClassification, "llama", ENDS_WITH_ITS_PAD, pad_token_id=pad_id
    )
    theirs = AutoModelForSequenceClassification.from_pretrained(name, pad_token_id=2)
    rows = texts.REVIEWS[:12]
    expected = torch.cat([theirs(**plain_tokens(name, row)).logits for row in rows])
    kept, ours = classifier_of(name, tmp_path)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(model.forward(ours, tokens_of(kept, rows)), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom", "bert"])
@torch.no_grad()
def test_a_text_without_tokens_is_classified_as_it_is_alone(kind, tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModel, kind, {"template": "$A"})
    kept, ours = classifier_of(name, tmp_path)
    beside = model.forward(ours, tokens_of(kept, ["", LONG]))
    torch.testing.assert_close(beside[:1], model.forward(ours, tokens_of(kept, [""])))


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
@torch.no_grad()
def test_an_own_model_gets_tokens_whose_padding_changes_nothing(kind, tmp_path):
    own = AutoModelForSequenceClassification.from_pretrained(texts.save_model(tmp_path / "model", AutoModel, kind))
    name = texts.save_tokenizer(tmp_path / "tokenizer", **LEFT)
    rows = texts.REVIEWS[:6]
    expected = torch.cat([own(**plain_tokens(name, row)).logits for row in rows])
    torch.testing.assert_close(
        own(**tokens_of(pretrained.tokenizer(name, 16, locate(tmp_path)), rows)).logits, expected
    )


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("case", [case for case in PADDINGS if case.endswith(("left", "its pad"))])
@torch.no_grad()
def test_a_text_is_embedded_as_the_library_embeds_it_alone(case, pooling, tmp_path):
    kind, tokenizer, config = PADDINGS[case]
    name = texts.save_model(tmp_path, AutoModel, kind, tokenizer, **config)
    as_sentence_model(tmp_path, pooling)
    theirs = AutoModel.from_pretrained(name)
    rows = texts.REVIEWS[:10]
    vectors = [theirs(**plain_tokens(name, row)).last_hidden_state[0] for row in rows]
    expected = torch.stack([each[0] if pooling == "cls" else each.mean(0) for each in vectors])
    # A folder that is given by a URL is copied first.
    torch.testing.assert_close(embeddings_of(tmp_path.as_uri(), rows), expected)


@pytest.mark.parametrize(
    ("kind", "config", "limit"),
    [
        ("bert", {"max_position_embeddings": 32}, 32),
        ("gpt2", {"n_positions": 24}, 24),
        ("mpt", {"max_seq_len": 24}, 24),
        ("roberta", {"max_position_embeddings": 34, "pad_token_id": 1}, 32),
        ("mpnet", {"max_position_embeddings": 34}, 32),
    ],
)
def test_a_text_is_cut_at_the_models_last_position(kind, config, limit, tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModel, kind, **config)
    inputs = tokens_of(pretrained.tokenizer(name, 256, locate(tmp_path)), [LONG])
    theirs = AutoModel.from_pretrained(name)
    assert theirs(**inputs).last_hidden_state.shape[1] == limit
    with pytest.raises((IndexError, RuntimeError)):
        theirs(**plain_tokens(name, LONG, truncation=True, max_length=limit + 1))


@pytest.mark.parametrize(
    ("tokenizer", "files", "limit"),
    [
        ({}, {}, 600),
        ({"model_max_length": 300}, {}, 300),
        ({"model_max_length": 20, "truncation_side": "left"}, {}, 20),
        ({"model_max_length": 300}, {"sentence_bert_config": {"max_seq_length": 20}}, 20),
        ({"model_max_length": 20}, {"sentence_bert_config": {"max_seq_length": 300}}, 300),
        ({}, {"sentence_bert_config": {"max_seq_length": 9000}}, 600),
        ({}, {"sentence_bert_config": {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 20}}}, 20),
        ({}, {"sentence_distilbert_config": {"max_seq_length": 20}}, 20),
    ],
)
@torch.no_grad()
def test_a_model_keeps_its_own_limit_and_training_has_a_bound_too(tokenizer, files, limit, tmp_path):
    name = texts.save_model(tmp_path, AutoModel, "distilbert", tokenizer, max_position_embeddings=600)
    as_sentence_model(tmp_path, **files)
    text = f"bad {LONG}"
    vectors = AutoModel.from_pretrained(name)(**plain_tokens(name, text, truncation=True, max_length=limit))
    torch.testing.assert_close(embeddings_of(name, [text]), vectors.last_hidden_state.mean(1))
    inputs = tokens_of(pretrained.tokenizer(name, 256, locate(tmp_path / "run")), [text])
    assert inputs["input_ids"].shape == (1, min(limit, 256))


@pytest.mark.parametrize(("lowers", "meant"), [(True, "good film"), (False, "Good film")])
def test_a_sentence_model_strips_a_text_and_may_lower_it(lowers, meant, tmp_path):
    name = texts.save_model(tmp_path, AutoModel, "bert")
    # This one keeps spaces, as the tokenizers of RoBERTa and GPT-2 do.
    spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "Isolated", "invert": False}
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pre_tokenizer": spaces}))
    as_sentence_model(tmp_path, sentence_bert_config={"do_lower_case": lowers})
    expected = AutoModel.from_pretrained(name)(**plain_tokens(name, meant)).last_hidden_state.mean(1)
    torch.testing.assert_close(embeddings_of(name, [" Good film \n"]), expected)


@pytest.mark.parametrize(
    ("tokenizer", "max_tokens", "message"),
    [
        ({}, 1, "no room for text"),
        ({"pad_token": None, "unk_token": None}, 16, "no token to pad with"),
        ({"pad_token": "[NEW]"}, 16, "no embedding for its pad id"),
    ],
)
def test_a_tokenizer_that_cannot_cut_or_pad_is_refused(tokenizer, max_tokens, message, tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModel, "bert", tokenizer)
    with pytest.raises(UsageError, match=message):
        classifier_of(name, tmp_path, max_tokens)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=20))
def test_packed_texts_never_overlap(lengths):
    starts, width = packing.places(lengths)
    slots = [(line, start + n) for (line, start), length in zip(starts, lengths, strict=True) for n in range(length)]
    assert len(set(slots)) == sum(lengths)
    assert max(place for _, place in slots) == width - 1


@pytest.mark.parametrize(
    ("kind", "is_packed"), [("bert", True), ("roberta", True), ("roformer", True), ("distilbert", False)]
)
def test_a_model_without_its_padding_has_the_librarys_logits_and_gradients(kind, is_packed):
    torch.manual_seed(0)
    shape = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, initializer_range=0.3, **shape)
    ours = AutoModelForSequenceClassification.from_config(config).eval()
    mask = (torch.arange(40) < torch.randint(1, 41, (12, 1))).long()
    inputs = {
        "input_ids": torch.randint(2, 20, mask.shape).where(mask > 0, config.pad_token_id),
        "attention_mask": mask,
    }
    both = [model.forward(ours, inputs), ours(**inputs).logits]
    trained = [parameter for parameter in ours.parameters() if parameter.requires_grad]
    gradients = [torch.autograd.grad(logits.square().sum(), trained) for logits in both]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert packing.can_pack(ours) == is_packed


# The second runs when it is packed, but has a convolution across neighbouring tokens.
@pytest.mark.parametrize(("kind", "is_packed"), [("bert", True), ("nystromformer", False)])
@pytest.mark.parametrize("scale", [0, 1000])
def test_whether_texts_are_packed_does_not_depend_on_the_weights(kind, is_packed, scale, tmp_path):
    name = texts.save_model(tmp_path, AutoModel, kind)
    ours = AutoModelForSequenceClassification.from_pretrained(name)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.mul_(scale)
    state = torch.get_rng_state()
    assert packing.can_pack(ours) == is_packed
    assert torch.equal(torch.get_rng_state(), state)


def test_a_resume_packs_texts_as_the_run_began_to(tmp_path, monkeypatch):
    name = texts.save_model(tmp_path / "bert", AutoModel, "bert")
    data = texts.write_reviews(tmp_path, name)

    def train(run, steps):
        settings = {"model": name, "exact": True, "max_steps": steps, "best": None, "gangs": inline.in_this_process}
        return weights_of(train_locally(data, tmp_path / run, 1, "finetune-text", **settings))

    whole = train("whole", 2)
    train("resumed", 1)
    train("of an earlier release", 1)
    (answer,) = tmp_path.glob("of an earlier release/.data/packing-*")
    answer.unlink()
    assert train("of an earlier release", 2) == whole
    monkeypatch.setattr(model, "can_pack", lambda _: False)
    assert train("resumed", 2) == whole
    assert train("never packed", 2) != whole
