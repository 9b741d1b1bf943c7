"""`finetune-chat`, against plain transformers on padded batches."""

import itertools
import json

import pandas as pd
import peft
import pyarrow.json
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import sparkdl_sync as sds
from sparkdl_sync.columns.chat_template import template_of
from sparkdl_sync.recipes.chat import packing, pretrained, step
from sparkdl_sync.serving import export
from sparkdl_sync.storage import locate
from tests import chats
from tests.chats import greedy, questions, tiny_model
from tests.support import stored_rows, weights_of

pytestmark = pytest.mark.usefixtures("without_spark")
CAUSAL = transformers.AutoModelForCausalLM
# It drops the thoughts of all but the last response, as Qwen3's does.
FORGETFUL = chats.CHATML.replace(
    "m.content", "m.content if loop.last or m.role == 'user' else m.content.split('|')[-1]"
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


def fit(model, data, run, **settings):
    named = {"features": "prompt", "label": "response"} if "response" in getattr(data, "columns", ()) else {}
    return sds.fit("finetune-chat", model=model, data=data, run=run, **{"workers": 1, "epochs": 1} | named | settings)


def conversation(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return [*conversation("Where?"), {"role": "assistant", "tool_calls": [call]}]


def padded_loss(model, conversations):
    """The library's own loss, with labels that are put together piece by piece."""
    encode = chats.tiny_tokenizer().encode
    rows, labels = [], []
    for messages in conversations:
        rows.append([])
        labels.append([])
        for message in messages:
            pieces = [f"<|start|>{message['role']}\n", f"{message['content']}<|end|>", "\n"]
            for ids, is_scored in zip(map(encode, pieces), [False, message["role"] == "assistant", False], strict=True):
                rows[-1] += ids
                labels[-1] += ids if is_scored else [-100] * len(ids)

    def padded(lists, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, filler)

    mask = padded([[1] * len(row) for row in rows], 0)
    return model(input_ids=padded(rows, 0), attention_mask=mask, labels=padded(labels, -100), use_cache=False).loss


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen3_moe", "mamba"])
def test_a_step_equals_the_plain_padded_computation(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(step, "_LOGITS_AT_ONCE", 310 * 5)
    folder = tiny_model(tmp_path / "model", kind)
    pairs = questions(14).to_numpy().tolist()
    talks = [conversation(*pair, *(["and the cow", "moo " * n] if n % 3 == 1 else [])) for n, pair in enumerate(pairs)]
    plain = {"optimizer": {"name": "sgd", "momentum": 0}, "clip_norm": None, "batch_size": 12, "micro_batch": 4}
    rate = {"base": 0.1, "scaling": "none", "warmup": "none", "decay": "steps"}
    train, val = pd.DataFrame({"messages": talks[:12]}), pd.DataFrame({"messages": talks[9:]})
    run = fit(folder, train, tmp_path / "run", val_data=val, lr=rate, **plain)

    model = CAUSAL.from_pretrained(folder)
    assert packing.keeps_rows_apart(model) == (kind != "mamba")
    loss = padded_loss(model, talks[:12])
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert run.history.train_loss[0] == pytest.approx(loss.item(), 1e-5)
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=2e-6, rtol=1e-4)
    assert run.metrics["val_loss"] == pytest.approx(padded_loss(model, talks[9:]).item(), 1e-4)
    assert run.evaluate(val, workers=1)["val_loss"] == pytest.approx(run.metrics["val_loss"], 1e-5)


@pytest.fixture(scope="module", params=[chats.CHATML, FORGETFUL], ids=["chatml", "forgetful"])
def template(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    model = tiny_model(folder / "model", template=request.param, max_position_embeddings=4096)
    return template_of(pretrained.files(model, locate(folder / "kept")))


@given(
    st.lists(st.lists(st.sampled_from(["a", "moo", " ", "|", "é", "🐝", "<|end|>", "user\n"]), min_size=1), min_size=2)
)
def test_each_response_is_scored_once_with_its_end_token_after_the_prompt_that_generation_gives(template, pieces):
    messages = conversation(*("x" + "".join(each[:9]) for each in pieces[:8]))
    found = []
    for ids, is_scored, is_cut in template.examples(messages, None, 4096):
        assert not is_cut
        for start in [n for n in range(1, len(ids)) if is_scored[n] > is_scored[n - 1]]:
            end = [*is_scored, False].index(False, start)
            found.append((ids[:start], template.text(ids[start:end], with_special_tokens=True)))
    turns = range(1, len(messages), 2)
    assert found == [(template.prompt(messages[:n]), messages[n]["content"] + "<|end|>") for n in turns]


@pytest.mark.parametrize("lora", [{}, {"rank": 4, "dropout": 0.1}], ids=["full", "lora"])
def test_an_exact_run_depends_neither_on_workers_nor_on_a_resume_nor_on_recomputing_or_sharding(llama, lora, tmp_path):
    settings = {"exact": True, "epochs": 2, "lora": lora}
    fit(llama, questions(70), tmp_path / "one", **settings)
    fit(llama, questions(70), tmp_path / "other", workers=3, max_steps=3, shard="all", **settings)
    fit(llama, questions(70), tmp_path / "other", workers=2, max_steps=5, **settings)
    fit(llama, questions(70), tmp_path / "other", workers=2, activation_checkpointing=True, shard="all", **settings)
    assert weights_of(tmp_path / "other") == weights_of(tmp_path / "one")


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "qwen3_moe", "mamba"])
def test_other_architectures_end_the_same_sharded_in_bfloat16(kind, tmp_path):
    model = tiny_model(tmp_path / "model", kind)
    settings = {"exact": True, "precision": "bfloat16", "max_steps": 2}
    fit(model, questions(40), tmp_path / "whole", **settings)
    fit(model, questions(40), tmp_path / "sharded", workers=2, shard="all", **settings)
    assert weights_of(tmp_path / "sharded") == weights_of(tmp_path / "whole")


def test_a_model_of_seven_billion_is_refused_from_its_config_with_the_gpus_that_it_needs(llama, tmp_path):
    """It has no weights to fetch. 16 bytes for each parameter make 100 GB."""
    tiny_tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tiny_tokenizer.save_pretrained(tmp_path / "large")
    transformers.LlamaConfig().save_pretrained(tmp_path / "large")
    with pytest.raises(sds.UsageError, match=r"take 100 GB on each, .* It needs 4 workers of that size"):
        fit(str(tmp_path / "large"), questions(40), tmp_path / "run", device_memory_mb=40 * 1024)


def test_weights_that_are_too_large_to_hold_are_read_from_their_file(llama, tmp_path, monkeypatch):
    prompts = questions(3)
    expected = list(fit(llama, questions(40), tmp_path).generate(prompts, max_new_tokens=3).generated)
    monkeypatch.setattr(export, "MOST_BYTES_HELD", 0)
    run = sds.load(tmp_path)
    assert not isinstance(run._exported.weights, bytes)
    assert list(run.generate(prompts, max_new_tokens=3).generated) == expected
    weights = tmp_path / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(sds.UsageError, match="is damaged"):
        _ = run.model


@pytest.mark.parametrize(("kind", "lora"), [("llama", {"rank": 8}), ("phi3", {}), ("gpt2", {"rank": 8})])
def test_a_rows_text_is_what_transformers_gives_for_it_alone_from_the_export(kind, lora, tmp_path):
    folder = tiny_model(tmp_path / "model", kind)
    run = fit(folder, questions(100), tmp_path / "run", epochs=6, lr=0.01, lora=lora)
    assert run.history.train_loss.iloc[-1] < 0.8 * run.history.train_loss[0]
    prompts = [*questions(9).prompt, "é" * 40, "é" * 42, "é" * 60, None]
    ours = run.generate(pd.DataFrame({"prompt": prompts}), max_new_tokens=12)
    assert ours.error[:11].isna().all()
    assert ["no room" in ours.error[11], ours.error[12]] == [True, "prompt is empty"]
    exports = {run.export(tmp_path / "whole", "transformers"): CAUSAL}
    exports |= {run.export(tmp_path / "adapter", "adapter"): peft.AutoPeftModelForCausalLM} if lora else {}
    for out, kind_of_model in exports.items():
        model, tokenizer = kind_of_model.from_pretrained(out), transformers.AutoTokenizer.from_pretrained(out)
        model.generation_config.update(**transformers.GenerationConfig.from_pretrained(out).to_diff_dict())
        rooms = [12] * 9 + [
            96 - len(tokenizer.encode(f"<|start|>user\n{'é' * n}<|end|>\n<|start|>assistant\n")) for n in (40, 42)
        ]
        assert list(ours.generated[:11]) == [
            greedy(model, tokenizer, *pair) for pair in zip(prompts, rooms, strict=False)
        ]


def test_adapters_leave_the_base_alone_and_have_their_own_rate(llama, tmp_path):
    run = fit(llama, questions(50), tmp_path / "run", lora={"rank": 2, "layers": ["q_proj"]}, precision="bfloat16")
    assert run.history.lr.max() == pytest.approx(0.001, 0.4)
    assert sum(p.numel() for name, p in run.model.named_parameters() if "lora_B" in name and p.any()) == 2 * 2 * 32
    torch.testing.assert_close(
        run.model.unload().state_dict(), CAUSAL.from_pretrained(llama).state_dict(), atol=0, rtol=0
    )
    with pytest.raises(sds.UsageError, match="other settings of lora"):
        fit(llama, questions(50), tmp_path / "next", init_from=run, lora={"rank": 2})


def test_tonights_model_starts_from_last_nights_and_is_compared_with_it(llama, tmp_path, capsys):
    data = sds.prepare(questions(200), tmp_path / "data", recipe="finetune-chat", model=llama, label="response")
    first = fit(llama, data, tmp_path / "1", lr=0.01)
    sds.prepare(questions(240), data, update=True)
    second = fit(llama, data, tmp_path / "2", lr=0.01, init_from=first, require={"no_worse_than": first})
    assert second.history.train_loss[0] < 0.6 * first.history.train_loss[0]
    assert "It is no worse" in capsys.readouterr().err
    with pytest.raises(sds.RequirementError):
        fit(llama, data, tmp_path / "3", require={"no_worse_than": second})


def test_a_row_means_the_same_as_a_prompt_as_messages_and_as_json_in_a_csv(llama, tmp_path):
    table = questions(20).assign(response=["None", "NA", *questions(20).response[2:]])
    messages = [conversation(*pair) for pair in table.to_numpy()]
    table.to_csv(tmp_path / "prompts.csv", index=False)
    pd.DataFrame({"messages": map(json.dumps, messages)}).to_csv(tmp_path / "messages.csv", index=False)
    run = fit(llama, table, tmp_path / "run", val_data=table)
    assert run.evaluate(tmp_path / "prompts.csv", workers=1) == pytest.approx(
        {"val_count": 20, "val_loss": run.metrics["val_loss"]}
    )
    for number, source in enumerate([pd.DataFrame({"messages": messages}), tmp_path / "messages.csv"]):
        other = fit(llama, source, tmp_path / str(number), val_data=source, init_from=run, lr=1e-12)
        assert other.metrics["val_loss"] == pytest.approx(run.metrics["val_loss"], 1e-5)
    texts = run.generate(table, max_new_tokens=4).generated
    assert list(run.generate(pd.DataFrame({"messages": messages}), max_new_tokens=4).generated) == list(texts)


def test_a_tools_arguments_are_learnt_as_they_were_written_or_refused(tmp_path):
    calls = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    model = tiny_model(tmp_path / "model", template=chats.CHATML.replace("{{ m.content }}", calls))
    skipped = [*conversation("Hi"), {"role": "assistant", "content": "No", "weight": 0}]
    table = pd.DataFrame({"messages": [calling(zone="é", id=3), skipped + calling(id="x7", n=2.5)]})
    run = fit(model, table, tmp_path / "run", val_data=table)
    template = template_of(run._exported.files)
    stored = [json.loads(row["messages"]) for row in stored_rows(next(tmp_path.glob("run/.data/table-*")), "train")]
    examples = [example for messages in stored for example in template.examples(messages, None, 96)]
    learnt = {template.text(list(itertools.compress(ids, is_scored))) for ids, is_scored, _ in examples}
    assert learnt == {'{"zone": "é", "id": 3}', '{"id": "x7", "n": 2.5}'}
    table[:1].to_json(tmp_path / "typed.jsonl", orient="records", lines=True)
    with pytest.raises(sds.UsageError, match="as a text of JSON"):
        fit(model, pyarrow.json.read_json(tmp_path / "typed.jsonl").to_pandas(), tmp_path / "other")


def test_it_shows_a_masked_example_and_counts_what_is_cut_or_left_out(llama, tmp_path, capsys):
    table = pd.DataFrame({"prompt": [f"{n} cat" for n in range(40)], "response": "meow"})
    table.loc[:2, "response"] = "meow" + " moo" * 60
    table.loc[3:4, "prompt"] = ["é" * 30, "é" * 31]
    table.loc[5, "response"] = " "
    fit(llama, table, tmp_path / "run", text={"max_tokens": 40}, micro_batch=1)
    said = capsys.readouterr().err
    assert "5 of 39 rows are cut at 40 tokens. In 2 no response is left" in said
    assert "Left out 1 row with no response" in said
    assert r"cat<|end|>\n<|start|>assistant\n[[meow<|end|>]]" in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": None}, "has no chat template"),
        ({"template": "{% for m in messages %}{{ m.content }}\n{% endfor %}"}, "no special token"),
        ({"template": chats.CHATML.replace("assistant\n", "assistant\n<think>")}, "does not write a response after"),
        ({"data": questions(30).drop(columns="response")}, "nothing to score. Name the column of the responses"),
        ({"data": pd.DataFrame({"messages": [[{"from": "human", "value": "Hi"}]]})}, "lacks a role"),
        ({"data": pd.DataFrame({"messages": [[{"role": "gpt", "content": "Hi"}]]})}, "has the role"),
        ({"data": pd.DataFrame({"messages": [str(conversation("Hi", "Ho"))]})}, "not valid JSON"),
        ({"data": pd.DataFrame({"instruction": ["Hi"]})}, "Cannot tell which column"),
        ({"text": {"max_tokens": 5}}, "no response starts within 5 tokens"),
        ({"lora": {"rank": 2, "layers": ["query"]}}, "lora.layers names query"),
        ({"lora": {"alpha": 2}}, "lora.rank is not set"),
        ({"data": questions(30).assign(tools="[]")}, "The column tools"),
        ({"data": pd.DataFrame({"messages": [calling(id=3)]})}, "leaves tool_calls out"),
        ({"compile": True}, "inputs of one shape"),
    ],
)
def test_bad_input_is_refused_before_training(changes, message, tmp_path):
    settings = {"data": questions(30)} | changes
    model = tiny_model(tmp_path / "model", template=settings.pop("template", chats.CHATML))
    with pytest.raises(sds.UsageError, match=message):
        fit(model, run=tmp_path / "run", **settings)
    assert not (tmp_path / "run/checkpoints").exists()
