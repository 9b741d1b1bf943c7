"""What the run keeps of a Hugging Face model gives what the library itself gives."""

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from sparkdl_sync.data.dataset.typed import Feature
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.tables.features import Texts
from sparkdl_sync.tasks.text import model, packing, pretrained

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


@pytest.mark.parametrize(("kind", "is_packed"), [("bert", True), ("roberta", True), ("distilbert", False)])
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
    gradients = [torch.autograd.grad(logits.square().sum(), list(ours.parameters())) for logits in both]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert packing.can_pack(ours) == is_packed
