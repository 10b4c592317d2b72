"""The same command again continues exactly, and nothing is overwritten silently."""

import errno
import shutil
import signal
from collections import Counter
from itertools import pairwise

import pytest
import torch

import runs
import synthetic
from runs import assert_same_training, journal, load, logs, metrics, pretrain
from ziphubert.data.index import CutIndex, open_split
from ziphubert.train import loop


def names(exp):
    return sorted(path.name for path in exp.glob("*.pt"))


def figures(exp):
    timings = ("elapsed", "throughput", "data_wait")
    return [{k: v for k, v in record.items() if k not in timings} for record in metrics(exp)]


@pytest.mark.parametrize(
    "flags",
    [("--num-workers", 2), ("--accum-grad", 3), ("--use-fp16", 1), ("--use-bf16", 1)],
    ids=lambda flags: flags[0],
)
def test_two_resumptions_change_nothing(corpus, tmp_path, flags):
    whole = pretrain(corpus, tmp_path / "whole", "--max-steps", 22, *flags)
    for steps in (4, 11, 22):
        parts = pretrain(corpus, tmp_path / "parts", "--max-steps", steps, *flags)
    assert metrics(whole)[-1]["epoch"] > 1
    assert_same_training(whole / "checkpoint-22.pt", parts / "checkpoint-22.pt")
    assert figures(whole) == figures(parts)


def test_another_ref_duration_leaves_the_learning_rate_alone(corpus, tmp_path):
    flags = ("--lr-hours", 0.001, "--max-steps")
    whole = pretrain(corpus, tmp_path / "whole", *flags, 6)
    path = pretrain(corpus, tmp_path / "parts", *flags, 3) / "checkpoint-3.pt"
    content = load(path)
    del content["progress"]["full_batch_seconds"]  # as 0.1.0 saved it
    torch.save(content, path)
    for steps, duration in ((4, 50), (6, 0.1)):
        parts = pretrain(corpus, tmp_path / "parts", *flags, steps, "--ref-duration", duration)
    rates = [[line["learning_rate"] for line in metrics(run)] for run in (whole, parts)]
    assert rates[0] == pytest.approx(rates[1]) and len(rates[0]) == 6


def test_another_seed_gives_another_run(corpus, tmp_path):
    one, other = (
        pretrain(corpus, tmp_path / f"{n}", "--max-steps", 2, "--seed", n) for n in (1, 2)
    )
    assert metrics(one)[0]["count_u_0"] != metrics(other)[0]["count_u_0"]
    with pytest.raises(AssertionError):
        assert_same_training(one / "checkpoint-2.pt", other / "checkpoint-2.pt")


def test_resuming_reads_no_audio_that_was_passed(corpus, exp, inject, monkeypatch):
    pretrain(corpus, exp, "--max-steps", 12)
    inject()
    read, real_read = [], CutIndex.read
    monkeypatch.setattr(
        CutIndex,
        "read",
        lambda self, i, *span: read.append(self.cut_id(i)) or real_read(self, i, *span),
    )
    pretrain(corpus, exp, "--max-steps", 13, "--sanity-check", 0)
    dev = open_split(corpus, "dev")
    assert [cut for cut in read if cut not in map(dev.cut_id, range(len(dev)))] == journal(exp)[0][
        "cuts"
    ][0]


def test_another_number_of_ranks_neither_loses_nor_repeats_data(tmp_path, exp, inject):
    # Each clip is a micro-batch, and the steps on 2, 1 and 3 ranks add up to one whole epoch.
    corpus = synthetic.make_corpus(tmp_path, count=24, seconds=(1.0, 1.0))
    cuts, flags = len(open_split(corpus, "train")), ("--max-duration", 1, "--num-epochs", 1)
    alone = 2 + (cuts - 10) % 3
    runs.run(corpus, exp, *flags, "--max-steps", 4, ranks=2)
    inject()
    pretrain(corpus, exp, *flags, "--max-steps", 4 + alone)
    output = runs.run(corpus, exp, *flags, ranks=3)

    used = Counter(cut for entry in journal(exp) for batch in entry["cuts"] for cut in batch)
    assert len(used) == sum(used.values()) == cuts
    assert "Effective batch: was 2 s on 2 ranks, is now 1 s on 1" in logs(exp)
    assert "Effective batch: was 1 s on 1 ranks, is now 3 s on 3" in output
    steps = [entry for entry in journal(exp) if entry["rank"] == 0]
    assert [entry["step"] for entry in steps] == list(range(1, len(steps) + 1))
    ranks = Counter(entry["step"] for entry in journal(exp))
    for before, after in pairwise(steps):
        assert after["batch_count"] - before["batch_count"] == pytest.approx(
            ranks[before["step"]] / 1.2
        )
        assert after["lr"] - before["lr"] == pytest.approx(0.03 * 0.9 / 50, rel=0.01)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    weights = load(path)["model"]["final_proj.weight"].numpy().tobytes()
    data[data.index(weights) + 5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, lambda path: path.write_bytes(b"")])
def test_a_damaged_newest_checkpoint_is_passed_over(corpus, tmp_path, exp, damage):
    flags = ("--save-every-n", 2, "--max-steps")
    whole = pretrain(corpus, tmp_path / "whole", *flags, 6)
    damage(pretrain(corpus, exp, *flags, 4) / "checkpoint-4.pt")
    pretrain(corpus, exp, *flags, 6)
    assert logs(exp).count(f"Passing over {exp / 'checkpoint-4.pt'}") == 1
    assert f"Resuming from {exp / 'checkpoint-2.pt'}" in logs(exp)
    assert_same_training(whole / "checkpoint-6.pt", exp / "checkpoint-6.pt")
    assert figures(whole) == figures(exp)


def test_a_folder_with_only_damaged_or_foreign_checkpoints_is_left_alone(corpus, exp):
    exp.mkdir()
    (exp / "epoch-3.pt").write_bytes(b"half of it")
    with pytest.raises(SystemExit, match="no intact checkpoint"):
        pretrain(corpus, exp)
    torch.save({"model": {}}, exp / "epoch-3.pt")
    with pytest.raises(SystemExit, match=r"epoch-3\.pt: not a ziphubert checkpoint"):
        pretrain(corpus, exp)
    assert names(exp) == ["epoch-3.pt"]


def test_a_finished_run_is_left_as_it_is(corpus, exp):
    pretrain(corpus, exp, "--num-epochs", 1)
    before = {name: (exp / name).read_bytes() for name in [*names(exp), "metrics.jsonl"]}
    pretrain(corpus, exp, "--num-epochs", 1)
    assert before == {name: (exp / name).read_bytes() for name in [*names(exp), "metrics.jsonl"]}


def test_start_epoch_rewinds_once_and_keeps_what_came_later(corpus, exp):
    pretrain(corpus, exp, "--num-epochs", 3)
    original, per_epoch = (
        (exp / "epoch-3.pt").read_bytes(),
        load(exp / "epoch-1.pt")["progress"]["step"],
    )
    rewind = ("--start-epoch", 2, "--base-lr", 0.01, "--max-steps")
    pretrain(corpus, exp, *rewind, per_epoch + 2)
    (aside,) = (exp / "set-aside").iterdir()
    assert (aside / "epoch-3.pt").read_bytes() == original
    assert metrics(aside)[-1]["step"] == 3 * per_epoch
    assert not (exp / "epoch-2.pt").exists()

    pretrain(corpus, exp, *rewind, per_epoch + 4)
    assert f"Resuming from {exp}/checkpoint-{per_epoch + 2}.pt" in logs(exp)
    assert list((exp / "set-aside").iterdir()) == [aside]
    assert [record["step"] for record in metrics(exp)] == list(range(1, per_epoch + 5))
    with pytest.raises(SystemExit, match=r"has no epoch-8\.pt; its newest: epoch-1\.pt"):
        pretrain(corpus, exp, "--start-epoch", 9)


def test_a_refused_rewind_moves_nothing(corpus, exp):
    before = names(pretrain(corpus, exp, "--num-epochs", 2))
    with pytest.raises(SystemExit, match="--seed from 42 to 1"):
        pretrain(corpus, exp, "--start-epoch", 2, "--seed", 1)
    assert names(exp) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--encoder-dim", "16,32"), "change --encoder-dim from 16,24 to 16,32"),
        (("--average-period", 3), "change --average-period from 2 to 3"),
        (("--do-normalize", 0), "change --do-normalize from 1 to 0"),
        (("--max-duration", 5), "--max-duration from 4.0 to 5.0 in the middle of epoch 1"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_by_name(corpus, exp, flags, message):
    pretrain(corpus, exp, "--max-steps", 2)
    with pytest.raises(SystemExit, match=message):
        pretrain(corpus, exp, "--max-steps", 3, *flags)


def test_other_labels_are_refused(corpus, tmp_path, exp):
    pretrain(corpus, exp, "--max-steps", 2)
    with pytest.raises(SystemExit, match="change the codebook"):
        pretrain(synthetic.make_corpus(tmp_path, seed=1), exp, "--max-steps", 3)


def test_other_changes_take_effect_and_are_logged(corpus, tmp_path, exp):
    steps = metrics(pretrain(corpus, exp, "--num-epochs", 1))[-1]["step"]
    moved = shutil.copytree(corpus, tmp_path / "moved")
    pretrain(moved, exp, "--num-epochs", 2, "--base-lr", 0.003, "--max-duration", 8)
    assert "Changed --base-lr from 0.03 to 0.003" in logs(exp)
    assert "Changed --max-duration from 4.0 to 8.0" in logs(exp)
    assert metrics(exp)[steps]["learning_rate"] < metrics(exp)[steps - 1]["learning_rate"] / 5
    assert metrics(exp)[-1]["step"] < 1.7 * steps


def test_pruning_keeps_what_averaging_and_recovery_need(corpus, exp):
    flags = ("--save-every-n", 5, "--keep-last-k", 2, "--save-every-minutes", 1e-9)
    pretrain(corpus, exp, *flags, "--max-steps", 3)
    pretrain(corpus, exp, *flags, "--max-steps", 24)
    steps = [f"checkpoint-{step}.pt" for step in (3, 15, 20, 22, 23, 24)]
    assert names(exp) == sorted([*steps, "best-valid-loss.pt", "epoch-1.pt"])
    best = min(metrics(exp, "dev"), key=lambda record: record["loss"])
    assert load(exp / "best-valid-loss.pt")["progress"]["step"] == best["step"]


def test_a_stop_during_validation_postpones_it(corpus, tmp_path, exp, monkeypatch):
    whole = pretrain(corpus, tmp_path / "whole", "--max-steps", 6, "--valid-interval", 3)
    real = loop.Loader.validation
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(loop.Loader, "validation", lambda *a: signal.raise_signal(2) or real(*a))
        pretrain(corpus, exp, "--max-steps", 6, "--valid-interval", 3)
    assert metrics(exp, "dev") == []
    pretrain(corpus, exp, "--max-steps", 6, "--valid-interval", 3)
    assert [r["loss"] for r in metrics(exp, "dev")] == [r["loss"] for r in metrics(whole, "dev")]
    assert_same_training(whole / "checkpoint-6.pt", exp / "checkpoint-6.pt")


def test_a_rewind_with_other_training_settings_is_a_new_one(corpus, exp):
    steps = metrics(pretrain(corpus, exp, "--num-epochs", 1))[-1]["step"]
    for changed in (("--base-lr", 0.02), ("--base-lr", 0.01), ("--max-duration", 2)):
        pretrain(corpus, exp, "--start-epoch", 2, "--max-steps", steps + 1, *changed)
    assert logs(exp).count(f"Resuming from {exp / 'epoch-1.pt'}") == 3
    assert len(list(exp.glob(f"set-aside/*/checkpoint-{steps + 1}.pt"))) == 2


def test_a_postponed_validation_is_recorded_once_however_often_the_run_restarts(
    corpus, exp, monkeypatch
):
    real = loop.Loader.validation
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(loop.Loader, "validation", lambda *a: signal.raise_signal(2) or real(*a))
        pretrain(corpus, exp, "--max-steps", 2)
    for _ in range(2):
        pretrain(corpus, exp, "--max-steps", 2)
    assert [record["step"] for record in metrics(exp, "dev")] == [2]


def test_a_missing_last_checkpoint_is_written_and_a_missing_best_is_replaced(corpus, exp):
    steps = metrics(pretrain(corpus, exp, "--num-epochs", 1))[-1]["step"]
    pretrain(corpus, exp, "--max-steps", steps)
    assert_same_training(exp / "epoch-1.pt", exp / f"checkpoint-{steps}.pt")
    (exp / "best-valid-loss.pt").unlink()
    pretrain(corpus, exp, "--max-steps", steps + 1, "--base-lr", 30)
    assert metrics(exp, "dev")[1]["loss"] > metrics(exp, "dev")[0]["loss"]
    assert load(exp / "best-valid-loss.pt")["progress"]["step"] == steps + 1


def test_a_read_error_is_not_taken_for_damage(corpus, exp, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    pretrain(corpus, exp, "--max-steps", 2)
    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(SystemExit, match=r"cannot read .*checkpoint-2\.pt: Input/output error"):
        pretrain(corpus, exp, "--max-steps", 3)
