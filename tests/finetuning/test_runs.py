"""Whole runs of `finetune` on a very small model."""

import shutil

import numpy as np
import pytest
import torch

import runs
import spoken
from recording import record_without_a_gpu
from runs import load, metrics
from ziphubert.asr.text import Normaliser
from ziphubert.asr.tokens import Tokens
from ziphubert.cli.arguments import parse
from ziphubert.cli.main import main
from ziphubert.errors import UserError
from ziphubert.model.heads import Recogniser
from ziphubert.train.config import Eden
from ziphubert.train.finetuning_config import FinetuneConfig
from ziphubert.train.finetuning_schedule import ThawingEden
from ziphubert.train.models import open_model
from ziphubert.train.scaled_adam import ScaledAdam

QUICK = ["--max-duration", "4", "--num-workers", "0", "--tensorboard", "0", "--log-interval", "1"]
BOTH = ["--use-ctc", "1", "--use-transducer", "1", "--decoder-dim", "16", "--joiner-dim", "16"]


@pytest.fixture
def arguments(pretrained, transcribed):
    def arguments(exp, *flags):
        places = ["--pretrained-dir", pretrained, "--manifest-dir", transcribed, "--exp-dir", exp]
        return [str(part) for part in (*places, *QUICK, *flags)]

    return arguments


@pytest.fixture
def finetune(arguments):
    def finetune(exp, *flags):
        main(["finetune", *arguments(exp, *flags)])
        return exp

    return finetune


def moved(before, after):
    return {name for name, value in before.items() if not torch.equal(value, after[name])}


def test_both_heads_learn_a_few_clips_by_heart_from_scratch(tmp_path):
    rng = np.random.default_rng(0)
    dev = {word: (spoken.say(word, rng), word) for word in ["ab", "cde", "f a"]}
    clips = {f"{word}-{copy}": clip for word, clip in dev.items() for copy in range(40)}
    corpus = spoken.write_corpus(tmp_path / "corpus", train=clips, dev=dev)
    flags = [*BOTH, "--max-steps", 120, "--schedule-offset", 50000, "--speed-factors", 1]
    flags += ["--conv-feature-layers", "[(16,10,5)] + [(16,4,4)] * 3 + [(32,3,3)]"]
    flags += ["--downsampling-factor", 1, "--encoder-dim", 32, "--encoder-unmasked-dim", 32]
    flags += ["--mask-prob", 0, "--mask-channel-prob", 0, "--max-duration", 2, "--num-buckets", 1]
    flags += ["--warm-step", 10, "--warmup-batches", 10, "--ctc-loss-scale", 1]
    main(["finetune", *runs.arguments(corpus, tmp_path, *flags)])
    last = metrics(tmp_path, "dev")[-1]
    assert max(last["cer"], last["ctc_cer"]) < 25
    assert f"wer: {last['wer']:.4g}, cer: {last['cer']:.4g}" in runs.logs(tmp_path)
    assert metrics(tmp_path)[0]["batch_count"] == 50000


def test_the_model_gives_its_architecture_weights_and_preset(finetune, pretrained, tmp_path):
    stored = open_model(finetune(tmp_path, "--max-steps", 1, "--num-heads", 2))
    assert stored.settings["encoder_dim"] == [16, 24] and stored.settings["do_normalize"]
    assert stored.settings["preset"] == "tiny" and stored.settings["use_ctc"]
    start = open_model(tmp_path / "checkpoint-0.pt").encoder_weights()
    torch.testing.assert_close(start, open_model(pretrained).encoder_weights(), rtol=0, atol=0)
    model = stored.build()
    assert isinstance(model, Recogniser) and model.joiner is None
    assert Tokens.from_asset(stored.assets["tokens"]).pieces[2:] == list("▁abcdef")


def test_a_recogniser_can_be_fine_tuned_again_with_other_heads(finetune, tmp_path):
    first = finetune(tmp_path / "first", "--max-steps", 1)
    second = finetune(tmp_path / "second", "--max-steps", 1, "--pretrained-dir", first, *BOTH)
    start = open_model(second / "checkpoint-0.pt").encoder_weights()
    torch.testing.assert_close(start, open_model(first).encoder_weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--encoder-dim", "16,32"], "--encoder-dim is 16,32, but .* has 16,24"),
        (["--encoder-dim", "16"], "--encoder-dim is 16, but .* has 16,24"),
        (["--do-normalize", "false"], "--do-normalize is 0, but .* has 1"),
        (["--use-ctc", "0"], "needs a head"),
        (["--pretrained-dir", "absent"], "absent: no such file"),
        (["--pretrained-dir", ""], "give --pretrained-dir MODEL, or --preset"),
    ],
)
def test_conflicts_are_refused_before_anything_is_written(finetune, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        finetune(tmp_path / "exp", *flags)
    assert not (tmp_path / "exp").exists()


def test_a_conflict_in_a_config_file_is_refused(finetune, tmp_path):
    (tmp_path / "own.toml").write_text("num_heads = 4")
    with pytest.raises(SystemExit, match=r"--num-heads is 4, but .* has 2,2"):
        finetune(tmp_path / "exp", "--config", tmp_path / "own.toml")


def test_the_pretraining_folder_is_not_trained_into(finetune, pretrained):
    with pytest.raises(SystemExit, match="`pretrain` run; choose another --exp-dir"):
        finetune(pretrained)


def test_another_preset_changes_the_training_but_not_the_model(arguments, tmp_path):
    given = arguments(tmp_path, "--preset", "base")
    config = parse(FinetuneConfig, given, prog="finetune", description="")
    assert config.training.learning_rate.base_lr == 0.001 and config.model.heads.use_transducer
    assert config.model.encoder.zipformer.encoder_dim == (16, 24)
    assert config.model.encoder.front_end.do_normalize


def test_resuming_is_exact_and_needs_nothing_but_the_run(finetune, pretrained, tmp_path):
    copy = shutil.copytree(pretrained, tmp_path / "pretrained")
    bpe = tmp_path / "bpe.model"
    bpe.write_bytes(Tokens.train_bpe(["ab cd ef"], 14, Normaliser()).sentencepiece)
    flags = [*BOTH, "--pretrained-dir", copy, "--bpe-model", bpe, "--freeze-encoder-steps", 5]
    flags += ["--mask-channel-prob", 0.3, "--warm-step", 10]
    whole = finetune(tmp_path / "whole", *flags, "--max-steps", 15)
    assert metrics(whole)[-1]["epoch"] == 2
    frozen, thawed = (line["learning_rate"] for line in metrics(whole)[4:6])
    assert thawed < frozen / 2

    broken = finetune(tmp_path / "broken", *flags, "--max-steps", 3)
    shutil.rmtree(copy)
    bpe.write_bytes(Tokens.train_bpe(["ba dc fe"], 14, Normaliser()).sentencepiece)
    with pytest.raises(SystemExit, match="change the vocabulary"):
        finetune(broken, *flags, "--max-steps", 7)
    bpe.unlink()
    finetune(broken, *flags, "--max-steps", 7, "--num-workers", 2)
    finetune(broken, *flags, "--max-steps", 15)
    one, other = (load(exp / "checkpoint-15.pt") for exp in (whole, broken))
    for key in ("model", "model_avg", "optimizer"):
        torch.testing.assert_close(one[key], other[key], rtol=0, atol=0)


def test_the_model_may_be_named_otherwise_or_left_out_but_not_changed(
    finetune, arguments, pretrained, tmp_path, monkeypatch
):
    monkeypatch.chdir(pretrained.parent)
    exp = finetune(tmp_path / "exp", "--pretrained-dir", f"./{pretrained.name}/", "--max-steps", 1)
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(pretrained, tmp_path / "copy")
    for name in (pretrained, copy, pretrained / "checkpoint-2.pt", "moved-away"):
        given = arguments(exp, "--pretrained-dir", name)
        config = parse(FinetuneConfig, given, prog="finetune", description="")
        assert config.pretrained_dir == str(pretrained.resolve())
    main(["finetune", *arguments(exp, "--max-steps", 2)[2:]])
    assert [line["step"] for line in metrics(exp)] == [1, 2]
    with pytest.raises(SystemExit, match=r"change --pretrained-dir from .* to .*checkpoint-0.pt"):
        finetune(exp, "--pretrained-dir", pretrained / "checkpoint-0.pt")


def test_changed_transcripts_are_a_change_of_the_cuts(finetune, tmp_path):
    clips, corpus = spoken.utterances(12), tmp_path / "corpus"

    def resume(text, *flags):
        spoken.write_corpus(corpus, train=clips | {"edited": (spoken.noise(1), text)})
        return finetune(tmp_path / "exp", "--manifest-dir", corpus, *flags)

    resume("ab cd", "--max-steps", 1)
    for text in ("ab dc", "", None):
        with pytest.raises(SystemExit, match="change the training cuts in the middle of epoch 1"):
            resume(text)
    assert "Changed the training" not in runs.logs(resume("Ab, cd.", "--num-epochs", 1))
    assert "Changed the training cuts" in runs.logs(resume("ab dc", "--num-epochs", 2))


@pytest.mark.parametrize("warm_up", [0, 20])
def test_a_thawed_encoder_starts_as_gently_as_one_that_was_never_frozen(warm_up):
    def updates(schedule, frozen):
        weight = torch.nn.Parameter(torch.ones(64))
        optimiser, sizes = ScaledAdam([("weight", weight)]), []
        for step in range(1, frozen + 4):
            before = weight.detach().clone()
            weight.grad += (step > frozen) * torch.tensor([1.0, -1.0]).repeat(32)
            optimiser.threshold.fill_(torch.inf)  # the heads' gradients keep it above 0
            optimiser.step(schedule.rate(step, 0))
            sizes.append(float((weight.detach() - before).abs().mean()))
        return sizes[frozen:]

    settings = {"base_lr": 0.01, "warmup_batches": warm_up, "warmup_start": 0.1}
    fresh = updates(Eden(**settings), 0)
    assert updates(Eden(**settings), 60)[0] > 5 * fresh[0]
    assert updates(ThawingEden(**settings, frozen_steps=60), 60) == pytest.approx(fresh, rel=0.01)


def test_a_run_keeps_its_tokens_when_cuts_are_added(finetune, tmp_path):
    corpus = spoken.write_corpus(tmp_path / "corpus", train=spoken.utterances(8))
    flags = ["--manifest-dir", corpus, "--max-unknown-share", 0.1]
    exp = finetune(tmp_path / "exp", *flags, "--num-epochs", 1)
    more = {"new": (spoken.noise(1), "a z"), "bare": (spoken.noise(1), None)}
    spoken.write_corpus(corpus, train=spoken.utterances(8) | more)
    finetune(exp, *flags, "--num-epochs", 2)
    assert load(exp / "epoch-2.pt")["assets"] == load(exp / "epoch-1.pt")["assets"]
    assert "('z' × 1)" in runs.logs(exp)
    assert '"cut": "bare"' in (exp / "unused-cuts.jsonl").read_text()


@pytest.mark.parametrize("precision", ["--use-fp16", "--use-bf16"])
def test_half_precision_trains(finetune, tmp_path, precision):
    flags = [*BOTH, "--max-steps", 2, "--max-duration", 1.5, "--use-bf16", 0, precision, 1]
    assert metrics(finetune(tmp_path, *flags))[-1]["skipped_steps"] == 0
    assert metrics(tmp_path, "dev")[-1]["loss"] > 0


def test_two_ranks_unfreeze_the_encoder_together(arguments, tmp_path):
    exp, script = tmp_path / "exp", tmp_path / "keeping_weights.py"
    script.write_text(KEEPING_WEIGHTS)
    flags = [*BOTH, "--freeze-encoder-steps", 3, "--feature-grad-mult", 0, "--max-steps", 5]
    flags += ["--save-every-n", 1, "--schedule-offset", 0, "--vocab-size", 14, "--accum-grad", 2]
    with runs.started(runs.torchrun(2), arguments(exp, *flags), exp, script=script) as process:
        runs.finish(process)
    start, frozen, thawed, last = (load(exp / f"checkpoint-{n}.pt")["model"] for n in (0, 3, 4, 5))
    heads = {name for name in start if not name.startswith("encoder.")}
    front_end = {name for name in start if "feature_extractor" in name}
    assert moved(start, frozen) == heads
    assert "encoder.layer_norm.weight" in moved(frozen, thawed)
    assert not moved(start, last) & front_end
    other = load(tmp_path / "rank-1.pt")
    assert not moved(last, other["model"])
    assert other["assets"] == load(exp / "checkpoint-5.pt")["assets"]


KEEPING_WEIGHTS = """
import os, sys, torch
from ziphubert.cli.main import main
from ziphubert.train.finetuning import Finetuning

models, build = [], Finetuning.build_model
Finetuning.build_model = lambda task: models.append(build(task)) or models[0]
main(["finetune", *sys.argv[1:]])
kept = {"model": models[0].state_dict(), "assets": {"tokens": models[0].tokens.to_asset()}}
torch.save(kept, f"{sys.path[0]}/rank-{os.environ['RANK']}.pt")
"""


def test_a_run_that_has_saved_only_its_random_start_is_no_model(pretrained, tmp_path):
    shutil.copy(pretrained / "checkpoint-0.pt", tmp_path)
    with pytest.raises(UserError, match="has saved no trained weights yet"):
        open_model(tmp_path)


def test_a_recorded_run_trains_as_the_eager_one_once_it_thaws(finetune, tmp_path, monkeypatch):
    flags = ["--max-steps", "6", "--freeze-encoder-steps", "2", "--accum-grad", "1", *BOTH]
    eager = finetune(tmp_path / "eager", *flags)
    replays = record_without_a_gpu(monkeypatch)
    runs.assert_close_training(finetune(tmp_path / "fast", *flags, "--compile", "1"), eager)
    assert len(replays) >= 2 * 4
