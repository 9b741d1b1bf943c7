"""`finetune-chat` on Spark, with a tiny model and briefly with a real one."""

import pandas as pd
import pytest
import transformers

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from tests.chats import greedy, questions, tiny_model


@pytest.mark.parametrize("kind", ["map<string,string>", "struct<role:string,content:string>"])
def test_conversations_are_learnt_from_a_dataframe_and_answered_on_executors(spark, kind, tmp_path, monkeypatch):
    table = questions(120)
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in table.to_numpy()]
    frame = spark.createDataFrame(list(enumerate(turns)), f"n int, messages array<{kind}>")
    model = tiny_model(tmp_path / "llama")
    run = sds.fit("finetune-chat", model=model, data=frame, run=tmp_path / "run", workers=1, lr=0.01, epochs=20)
    assert list(run.generate(frame, max_new_tokens=9).toPandas().sort_values("n").generated) == list(table.response)

    monkeypatch.setattr("signal.signal", lambda *_: None)
    table[["prompt"]].to_csv(tmp_path / "new.csv", index=False)
    assert main(["predict", run.path, f"{tmp_path}/new.csv", f"{tmp_path}/out.csv", "--max-new-tokens", "9"]) == 0
    assert list(pd.read_csv(tmp_path / "out.csv").generated) == list(table.response)


def test_the_default_model_trains_and_answers_as_its_export_does(spark, tmp_path):
    table = questions(10)
    settings = {"lora": {"rank": 4}, "batch_size": 4, "epochs": 1, "workers": 1}
    run = sds.fit(
        "finetune-chat", data=table[:8], val_data=table[8:], label="response", run=tmp_path / "run", **settings
    )
    out = run.export(tmp_path / "out", "transformers")
    model, tokenizer = (
        kind.from_pretrained(out) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompts = ["What is the capital of France?", "Name a colour."]
    ours = run.generate(pd.DataFrame({"prompt": prompts}), max_new_tokens=10).generated
    assert list(ours) == [greedy(model, tokenizer, prompt, 10) for prompt in prompts]
    assert "Paris" in ours[0]
