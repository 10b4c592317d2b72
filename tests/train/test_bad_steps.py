"""Non-finite steps, unreadable audio, roll-backs and replay."""

import logging
import shutil

import numpy as np
import pytest
import soundfile
import torch

import synthetic
from runs import journal, load, logs, metrics, pretrain
from ziphubert.cli.main import main
from ziphubert.data.index import open_split
from ziphubert.train import loop
from ziphubert.train.health import Health
from ziphubert.train.precision import LossScale


@pytest.fixture(params=[0, 1], ids=["status at once", "status a step late"])
def lag(request):
    loop.STATUS_LAG["cpu"] = request.param
    yield request.param
    loop.STATUS_LAG["cpu"] = 0


def assert_all_files_finite(exp):
    for path in exp.rglob("*.pt"):
        assert all(value.isfinite().all() for value in load(path)["model"].values()), path


@pytest.mark.parametrize("kind", ["nan_loss", "inf_gradient"])
def test_one_bad_step_is_skipped_and_changes_nothing(corpus, exp, inject, kind, lag):
    inject(kind=kind, steps=[4, 4])
    pretrain(corpus, exp, "--max-steps", 6, "--save-every-n", 1, "--inf-check", 1)
    before, after = load(exp / "checkpoint-3.pt"), load(exp / "checkpoint-4.pt")
    for key in ("model", "optimizer"):
        torch.testing.assert_close(after[key], before[key], rtol=0, atol=0)
    # The skipped step still takes its snapshot, so the average is that of steps 2 and 4.
    mean = (
        load(exp / "checkpoint-2.pt")["model"]["mask_emb"].double() + after["model"]["mask_emb"]
    ) / 2
    torch.testing.assert_close(after["model_avg"]["mask_emb"], mean)
    assert [record["skipped_steps"] for record in metrics(exp)] == [0, 0, 0, 1, 1, 1]
    assert journal(exp)[4]["weights"] != journal(exp)[3]["weights"]
    assert f"not finite on rank 0, with cuts {', '.join(journal(exp)[3]['cuts'][0])}" in logs(exp)
    assert logs(exp).count("Step 4: the ") == 1
    assert [path.name for path in (exp / "dumps").iterdir()] == ["step-4-rank-0.pt"]


def test_bad_steps_in_a_row_roll_back_and_go_on_with_other_data(corpus, exp, inject, lag):
    inject(kind="nan_loss", steps=[7, 9])
    flags = ("--save-every-n", 2, "--max-bad-steps", 2, "--lr-hours", 0.001)
    pretrain(corpus, exp, "--max-steps", 8, *flags)
    # Nothing has shown the weights of step 6 to be good; those of step 4 led to clean steps.
    assert f"rolling back to {exp / 'checkpoint-4.pt'}" in logs(exp)
    assert [entry["step"] for entry in journal(exp)] == [1, 2, 3, 4, 5, 6, 7, 8, 5, 6, 7, 8]
    rates = [entry["lr"] for entry in journal(exp)]
    assert rates[4:8] == rates[8:]
    cuts = [cut for entry in journal(exp) for cut in entry["cuts"][0]]
    assert len(cuts) == len(set(cuts))
    assert [record["step"] for record in metrics(exp)] == list(range(1, 9))
    assert metrics(exp)[-1]["rollbacks"] == 1
    assert list(exp.glob("set-aside/*/checkpoint-6.pt"))


def test_endless_bad_steps_stop_the_run_with_a_diagnosis(corpus, exp, inject, lag):
    inject(kind="inf_gradient", steps=[4, 10**9])
    with pytest.raises(SystemExit) as stop:
        pretrain(corpus, exp, "--save-every-n", 2, "--keep-last-k", 1, "--max-bad-steps", 3)
    message = str(stop.value)
    assert f"after 3 roll-backs to {exp / 'checkpoint-2.pt'}" in message
    assert "first non-finite value was in the gradient of layer_norm, with cuts clip-" in message
    assert len(journal(exp)) <= 3 + 4 * (3 + lag)
    assert load(exp / "checkpoint-2.pt")["progress"]["step"] == 2
    assert len(list((exp / "dumps").iterdir())) == 3
    assert_all_files_finite(exp)


def test_a_late_status_still_dumps_the_weights_that_failed(corpus, tmp_path, exp, inject, lag):
    before = load(pretrain(corpus, tmp_path / "other", "--max-steps", 2) / "checkpoint-2.pt")
    inject(kind="nan_loss", steps=[3, 3])
    dump = load(pretrain(corpus, exp, "--max-steps", 5) / "dumps" / "step-3-rank-0.pt")
    torch.testing.assert_close(dump["model"], dict(before["model"]), rtol=1e-6, atol=1e-7)


def test_the_fatal_step_is_dumped_even_when_the_limit_is_reached(corpus, exp, inject):
    inject(kind="nan_loss", steps=[2, 100])
    with pytest.raises(SystemExit, match="In step 4 on rank 0"):
        pretrain(corpus, exp, "--max-dumps", 1, "--max-bad-steps", 3, "--max-rollbacks", 0)
    assert [path.name for path in (exp / "dumps").iterdir()] == ["step-4-rank-0.pt"]


def test_a_roll_back_keeps_a_final_checkpoint_and_leaves_no_gap_in_the_epochs(corpus, exp, inject):
    flags = ("--accum-grad", 4, "--max-bad-steps", 2)  # 4 steps an epoch
    pretrain(corpus, exp, *flags, "--max-steps", 3)
    inject(kind="nan_loss", steps=[2, 3])
    pretrain(corpus, exp, *flags, "--num-epochs", 3)
    assert f"rolling back to {exp / 'checkpoint-3.pt'}" in logs(exp)
    assert load(exp / "checkpoint-3.pt")["reason"] == "final"
    assert [load(exp / f"epoch-{n}.pt")["progress"]["step"] for n in (1, 2, 3)] == [3, 5, 9]


def test_non_finite_weights_are_never_saved(corpus, exp, inject):
    inject(kind="nan_weights", steps=[3, 3])
    pretrain(corpus, exp, "--max-steps", 5, "--save-every-n", 1, "--valid-interval", 1)
    assert metrics(exp)[-1]["rollbacks"] == 1
    assert_all_files_finite(exp)


def test_an_epoch_without_an_update_is_an_error(corpus, exp, inject):
    with pytest.raises(SystemExit, match="an epoch would make no update"):
        pretrain(corpus, exp, "--accum-grad", 100)
    inject(kind="nan_loss", steps=[1, 100])
    with pytest.raises(SystemExit, match="epoch 1 made no update"):
        pretrain(corpus, exp, "--accum-grad", 8)


def test_a_crash_leaves_a_dump(corpus, exp, inject):
    inject(kind="raise", steps=[2, 2])
    with pytest.raises(ZeroDivisionError):
        pretrain(corpus, exp)
    assert load(exp / "dumps" / "step-2-rank-0.pt")["input"]["batches"][0]["cut_ids"]
    assert "ZeroDivisionError: an injected fault" in logs(exp)


def test_a_routine_loss_scale_back_off_is_no_fault(corpus, exp, inject):
    inject(kind="inf_gradient", steps=[2, 8])
    pretrain(corpus, exp, "--max-steps", 10, "--use-fp16", 1)
    assert [record["grad_scale"] for record in metrics(exp)][-2:] == [2**-7, 2**-7]
    assert "WARNING" not in logs(exp)
    assert not (exp / "dumps").exists()


def test_float16_that_overflows_at_any_scale_is_a_fault(corpus, exp, inject):
    inject(kind="inf_gradient", steps=[2, 10**9])
    with pytest.raises(SystemExit, match="gradient of layer_norm"):
        pretrain(corpus, exp, "--use-fp16", 1, "--max-duration", 2, "--max-rollbacks", 0)


def test_the_loss_scale_grows_as_published():
    scale, yes = LossScale(torch.device("cpu"), enabled=True), torch.tensor(True)
    changes = {}
    for step in range(1, 4001):
        before = float(scale.scale)
        scale.update(step, yes, ~yes)
        if float(scale.scale) != before:
            changes[step] = float(scale.scale)
    assert changes == {100: 2, 200: 4, 300: 8, 400: 16, 800: 32, 2000: 64, 4000: 128}


def overwrite(path, value):
    audio = soundfile.read(path)[0]
    audio[len(audio) // 4 :] = value
    soundfile.write(path, audio, 16000, format="WAV", subtype="FLOAT")


@pytest.fixture
def own_corpus(tmp_path):
    corpus = synthetic.make_corpus(tmp_path)
    train = open_split(corpus, "train")
    files = [
        next(tmp_path.glob(f"audio/{train.cut_id(i).split('.')[0]}.*")) for i in range(len(train))
    ]
    return corpus, files


def test_unreadable_audio_is_left_out_and_named_once(own_corpus, exp, inject):
    corpus, files = own_corpus
    files[0].unlink()
    files[1].write_bytes(b"not audio")
    overwrite(files[2], np.nan)
    inject()
    pretrain(corpus, exp, "--num-epochs", 2, "--num-workers", 1, "--max-duration", 8)
    for path in files[:3]:
        assert logs(exp).count(str(path)) == 1
    used = {cut for entry in journal(exp) for cut in entry["cuts"][0]}
    assert len(used) == len(files) - 3
    assert (metrics(exp)[-1]["left_out"], metrics(exp)[-1]["skipped_steps"]) == (6, 0)


def test_audio_that_has_all_gone_stops_the_run_and_loses_nothing(own_corpus, tmp_path, exp):
    corpus, _ = own_corpus
    pretrain(corpus, exp, "--max-steps", 3, "--max-duration", 1)
    shutil.rmtree(tmp_path / "audio")
    with pytest.raises(SystemExit, match="no audio could be read for 20 steps"):
        pretrain(corpus, exp, "--max-duration", 1)
    assert not (exp / "set-aside").exists()


def replayed(path, capsys):
    capsys.readouterr()
    main(["replay", str(path)])
    return capsys.readouterr().out


def test_replay_blames_loud_audio(own_corpus, exp, capsys):
    corpus, files = own_corpus
    overwrite(files[0], 3e38)
    pretrain(corpus, exp, "--num-epochs", 1, "--do-normalize", 0, "--extractor-mode", "layer_norm")
    (dump,) = (exp / "dumps").iterdir()
    report = replayed(dump, capsys)
    assert "first non-finite value is in the output of feature_extractor.conv_layers.0" in report
    assert "3e+38  audio" in report
    assert "In float32 the step is not finite" in report
    assert f"What to do: the audio of {files[0].stem}" in report


def test_replay_finds_a_float16_overflow_and_that_float32_is_clean(corpus, exp, capsys):
    checkpoint = load(pretrain(corpus, exp, "--max-steps", 2) / "checkpoint-2.pt")
    module = "encoder.encoders.1.encoder.layers.0.feed_forward2"
    checkpoint["model"][f"{module}.in_proj.weight"] *= 1e5
    torch.save(checkpoint, exp / "checkpoint-2.pt")
    pretrain(corpus, exp, "--max-steps", 3, "--use-fp16", 1)
    report = replayed(exp / "dumps" / "step-3-rank-0.pt", capsys)
    assert f"first non-finite value is in the output of {module}.in_proj." in report
    assert "output of encoder.encoders.1.encoder.layers.0.conv_module1" in report
    assert "In float32 the step is clean" in report
    assert "--use-bf16 1" in report


def test_replay_says_when_it_finds_nothing_and_refuses_other_files(corpus, exp, inject, capsys):
    inject(kind="nan_loss", steps=[1, 1])
    pretrain(corpus, exp, "--max-steps", 2)
    assert "is finite here" in replayed(exp / "dumps" / "step-1-rank-0.pt", capsys)
    with pytest.raises(SystemExit, match="not a ziphubert dump"):
        main(["replay", str(exp / "checkpoint-2.pt")])


def warnings_for(caplog, losses, shares=None):
    health = Health()
    with caplog.at_level(logging.WARNING):
        for step, (loss, share) in enumerate(
            zip(losses, shares or [0.1] * len(losses), strict=True), 1
        ):
            figures = {"loss": loss, "top_prediction_share": share}
            health.observe(
                step, figures | {"accuracy": 0, "baseline_accuracy": 0.1}, warming_up=step < 100
            )
    return caplog.messages


def test_a_lasting_jump_is_reported_once_with_its_step(caplog):
    falling = list(np.linspace(5, 3, 200))
    assert warnings_for(caplog, falling + [9] * 10 + [3] * 200) == []
    (message,) = warnings_for(caplog, falling + [5] * 300)
    assert message.startswith("Since step 201 the loss has stayed high")


def test_a_collapse_is_reported_once_but_not_in_warm_up(caplog):
    assert warnings_for(caplog, [3] * 300, [1.0] * 99 + [0.2] * 201) == []
    (message,) = warnings_for(caplog, [3] * 400, [0.2] * 150 + [0.99] * 250)
    assert message.startswith("Since step 151 over 90% of the predictions")
