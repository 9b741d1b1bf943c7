"""What the run keeps of a Hugging Face model gives what the library itself gives."""

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from sparkdl_sync.dataset.typed import Feature
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.text import model, packing, pretrained
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.tables.features import Texts
from tests import inline, texts
from tests.support import train_locally, weights_of

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A fine film.", "", "Très ennuyeux, 猫 " * 20, *("so " * count + "good" for count in range(9))]


def test_the_kept_tokenizer_and_weights_are_the_hubs(tmp_path):
    folder = locate(tmp_path)
    tokenizer = pretrained.tokenizer(NAME, 16, folder)
    feature = Feature(name="text", column="text", stored="text", kind="text", type="string")
    inputs = Texts(feature, tokenizer).collate({"text": pa.array(TEXTS)})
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
