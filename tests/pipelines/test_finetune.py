from dataclasses import replace
from pathlib import Path

import pytest

from optimize.baselines import lora
from tests.commands import client_of, read, run, sigkill, start, wait_until
from tests.scripted import write_world

pytestmark = pytest.mark.slow


def test_a_killed_training_resumes_and_its_adapter_is_scored_on_unseen_rows(command, workplace, tiny_model, store):
    write_world(workplace, photos=8)
    job = ["data.path=rows.jsonl", "student=hf", f"student.name={tiny_model}", f"mlflow.uri={store}", "output_dir=lora"]
    job += ["augmentation=noised", "steps=60", "lora.save_every=3", "lora.accumulation=2", "lora.learning_rate=0.01"]
    process = start(workplace, "finetune", *job)
    wait_until(lambda: Path("lora/checkpoint.zip").exists() or process.poll() is not None)
    sigkill(process)
    assert not Path("lora/adapter").exists()
    # A restart would come to the same losses, so the checkpoint gets a mark that only a resumed run can carry on.
    saved = lora.load_checkpoint(Path("lora/checkpoint.zip"))
    lora.save_checkpoint(replace(saved, seconds=1e6), Path("lora/checkpoint.zip"))
    run(workplace, "finetune", *job)

    summary, client = read("lora/summary.json"), client_of(store)
    assert summary["train_seconds"] > 1e6, "it started again"
    assert 0 < len(saved.losses) < len(summary["losses"]) == 60
    assert summary["losses"][: len(saved.losses)] == list(saved.losses)
    curve = sorted(client.get_metric_history(summary["run_id"], "loss"), key=lambda point: point.step)
    assert [point.value for point in curve] == summary["losses"]
    assert sum(summary["losses"][-5:]) < sum(summary["losses"][:5])
    assert client.get_run(summary["run_id"]).data.metrics["peak_memory_mb"] > 100

    scored = command("evaluate", "data.path=rows.jsonl", "strategies=[direct]", "adapter=lora/adapter")
    assert (list(scored["results"]), scored["left_out"]) == (["direct", "adapter"], 12)
    replies = {(row["id"], row["steps"][0]["text"]) for row in read("out/predictions.jsonl")}
    assert len(replies) > 12, "the adapter changes the replies"
