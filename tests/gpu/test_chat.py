"""`finetune-chat` and its generation, on a tiny Llama."""

import pyarrow as pa
import pytest
import torch

from tests.support import train_locally, weights_of
from tests.tables import write_frame

pytestmark = pytest.mark.gpu


@pytest.fixture
def chats():
    pytest.importorskip("peft")
    return pytest.importorskip("tests.chats")


@pytest.fixture
def train(chats, tmp_path, device):
    model = {"model": chats.tiny_model(tmp_path / "llama")}
    data = write_frame(tmp_path, chats.questions(200), "finetune-chat", model, label="response")
    return lambda run, **more: train_locally(data, tmp_path / run, 1, "finetune-chat", device=device, **model | more)


def test_responses_are_learnt_and_generated_as_on_a_cpu(chats, train, device):
    from sparkdl_sync.serving.generation import Generator

    run = train("run", epochs=12, activation_checkpointing=True, **{"lr.base": 0.01})
    table = chats.questions(8)
    written = Generator(run._exported, torch.device(device))({"prompt": pa.array(table.prompt.tolist())})
    assert written["prediction"].to_pylist() == list(table.response)


def test_an_exact_run_of_adapters_resumes_to_identical_weights(train):
    def weights(run, steps):
        return weights_of(train(run, exact=True, best=None, max_steps=steps, **{"lora.rank": 4}))

    assert weights("resumed", 2) != weights("resumed", 4) == weights("whole", 4)


def test_a_sharded_run_in_bfloat16_has_the_weights_of_a_whole_one(train):
    settings = {"exact": True, "precision": "bfloat16", "max_steps": 3, "activation_checkpointing": True}
    assert weights_of(train("sharded", shard="all", **settings)) == weights_of(train("whole", **settings))
