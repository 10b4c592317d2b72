"""The ablation recipe's split, settings, scheduling and table. Nothing is trained here."""

import json
import os
import signal
from collections import Counter

import numpy as np
import pytest
import soundfile
from egs.ablation import split
from egs.ablation.chart import draw_scores
from egs.ablation.design import ARMS, Design
from egs.ablation.jobs import Job, run_jobs
from egs.ablation.recipe import Ablation
from egs.ablation.results import read_outcome, table
from egs.corpus import Split
from egs.options import Options
from egs.stages import Stage
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from ziphubert.cli import label
from ziphubert.cli.arguments import parse
from ziphubert.cli.main import main
from ziphubert.errors import UserError
from ziphubert.inference.config import DecodeConfig
from ziphubert.report.page import COLOURS
from ziphubert.settings import build, read_preset
from ziphubert.train.config import PretrainConfig
from ziphubert.train.finetuning_config import FinetuneConfig

ARM = {arm.name: arm for arm in ARMS}


@given(st.integers(0, 2**32))
def test_the_sets_have_their_sizes_and_share_no_speaker_whatever_the_order(seed):
    rng = np.random.default_rng(seed)
    speakers = [*split.TEST_SPEAKERS, *map(str, range(30))]
    corpus = [
        split.Utterance(f"{speaker}-1-{n}", rng.uniform(2, 33), "A")
        for speaker in speakers
        for n in range(50)
    ]
    sets = split.choose(corpus)
    voices = {name: Counter(u.speaker for u in chosen) for name, chosen in sets.items()}
    assert voices["test"] == dict.fromkeys(split.TEST_SPEAKERS, 50)
    assert [len(voices[name]) for name in ("train", "dev")] == [24, 6]
    assert set().union(*voices.values()) == set(speakers)
    for name, seconds in (("train", 3600), ("dev", 720)):
        assert seconds - 20 < sum(u.seconds for u in sets[name]) <= seconds
        assert max(u.seconds for u in sets[name]) <= 20
    assert split.transcripts(corpus[::-1]) == split.transcripts(corpus)


@pytest.fixture
def corpus(tmp_path):
    rng = np.random.default_rng(0)
    parts = {"dev-clean": [*split.TEST_SPEAKERS, *range(7)], "train-clean-5": [7], "test": [99]}
    for part, speakers in parts.items():
        for speaker in speakers:
            folder = tmp_path / "corpus/LibriSpeech" / part / str(speaker) / "1"
            folder.mkdir(parents=True)
            names = [f"{speaker}-1-{n}" for n in range(2)]
            (folder / f"{speaker}-1.trans.txt").write_text("".join(f"{n} IT'S\n" for n in names))
            for name in names:
                soundfile.write(folder / f"{name}.flac", rng.normal(0, 0.1, 8000), 16000)
    return tmp_path / "corpus"


def recipe(corpus, **options):
    work = corpus.parent / "work"
    return Ablation(Options(recipe="ablation", audio=corpus, work_dir=work, **options))


def test_only_the_chosen_audio_has_text_and_changed_settings_restart_what_rests_on_them(
    corpus, monkeypatch
):
    monkeypatch.setattr(split, "FINETUNING_SECONDS", 1)
    monkeypatch.setattr(split, "TUNING_SECONDS", 3)
    ablation = recipe(corpus)
    for prepare in ablation.prepare_stages():
        main([str(word) for word in prepare.command[3:]])
    sets = [Split(ablation.manifests, name) for name in ("train", "dev", "test")]
    assert [(len(s.index), len(s.transcribed)) for s in sets] == [(10, 2), (6, 6), (16, 16)]
    everything = Split(ablation.all_text, "train")
    assert (len(everything.index), len(everything.transcribed)) == (10, 10)

    def stages(amendment):
        (ablation.work / "experiment.toml").write_text(amendment)
        return {job.name: job.stages for job in recipe(corpus).jobs()}

    before, after = stages(""), stages("[relabel]\nlayer = 3")
    changed = {name for name in before if before[name][-1].inputs != after[name][-1].inputs}
    assert changed == {"mel-second-pretrain", "mel-second-seed-1", "mel-second-seed-2"}
    with_all_text = [n for n, chain in before.items() if str(ablation.all_text) in chain[0].command]
    assert with_all_text == ["mel-all-text-seed-1"]
    label_stage, pretraining = before["mel-second-pretrain"]
    teacher = str(before["mel-mfcc-seed-1"][0].folder)
    assert teacher in label_stage.command and teacher in pretraining.command
    assert "mel-second-pretrain" not in {job.name for job in recipe(corpus, stop_stage=3).jobs()}
    kinds = {"label": label.Settings, "pretrain": PretrainConfig, "decode": DecodeConfig}
    for stage in (stage for chain in before.values() for stage in chain):
        if "--pretrained-dir" not in stage.command:
            command, *flags = stage.command[3:]
            parse(kinds.get(command, FinetuneConfig), flags, prog=command, description=None)


def test_a_corpus_or_flag_that_would_make_another_experiment_is_refused(corpus):
    with pytest.raises(UserError, match="takes no --preset"):
        recipe(corpus, preset="base")
    with pytest.raises(UserError, match="has no folder train-clean-5"):
        recipe(corpus / "LibriSpeech/dev-clean")
    (corpus / "LibriSpeech/dev-clean/422/1/422-1.trans.txt").write_text("422-1-0 A\n")
    with pytest.raises(UserError, match=r"422-1-1\.flac: has no line"):
        next(recipe(corpus).prepare_stages())
    (corpus / "LibriSpeech/dev-clean/422").rename(corpus / "aside")
    with pytest.raises(UserError, match="lacks the test speakers 422"):
        next(recipe(corpus).prepare_stages())


def test_budgets_follow_the_scale_and_every_run_anneals_to_a_fifth(tmp_path):
    path = tmp_path / "experiment.toml"
    path.write_text(
        "scale = 0.5\n[steps]\npretrain = 8000\nfinetune = 2000\nwaveform = 0.8\nlong = 10000"
    )
    design, paths = Design(path), {"manifest_dir": "d", "exp_dir": "e"}
    runs = [design.finetuning(arm, 1) for arm in ARMS]
    assert [run["max_steps"] for run in runs] == [1000, 1000, 5000, 1000, 800, 5000]
    assert design.pretraining(ARM["waveform-mfcc"])["max_steps"] == 3200
    for arm, run in zip(ARMS, runs, strict=True):
        loop = build(FinetuneConfig, read_preset(arm.preset, ["finetune"]) | run | paths).training
        hours = loop.max_steps * loop.batches.max_duration / 3600
        last = loop.learning_rate.rate(loop.max_steps, 0, hours) / run["base_lr"]
        assert last == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scael = 1", "scael is none of scale"),
        ("scale = 0", "scale must be a number above 0"),
        ("seeds = [1, 1]", "seeds must be a list of different"),
        ("[finetune]\nmask_porb = 0.1", "unknown setting --mask-porb; did you mean --mask-prob"),
        ("[second]\nbase_lr = 'high'", "--base-lr must be a number"),
        ("steps = 5", "steps must be a table"),
        ("[pretrain]\nmax_steps = 5", "takes its length from"),
    ],
)
def test_a_bad_amendment_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UserError, match=f"a.toml: .*{message}"):
        Design(tmp_path / "a.toml")


def test_the_table_measures_gains_from_the_best_arm_without_pretraining(tmp_path):
    def run(minutes, cer=0):
        folder = tmp_path / f"{minutes}-{cer}"
        folder.mkdir()
        lines = [
            {"split": "train", "step": n, "audio_seconds": n * 2000 * minutes, "throughput": speed}
            for n, speed in enumerate([100, 7, 100], 1)
        ]
        text = "".join(json.dumps(line | {"version": 1}) + "\n" for line in lines)
        (folder / "metrics.jsonl").write_text(text)
        sets = {"dev": {"cer": 90 - cer}, "test": {"cer": cer, "wer": 2 * cer}}
        (folder / "last-decode.json").write_text(json.dumps({"sets": sets}))
        return folder

    pretrained = read_outcome(ARM["mel-mfcc"], [run(50)], [run(10, 31), run(12, 29)])
    short = read_outcome(ARM["mel-scratch"], [], [run(10, 50)])
    long = read_outcome(ARM["mel-scratch-long"], [], [run(60, 38), run(60, 42)])
    ceiling = read_outcome(ARM["mel-all-text"], [], [run(60, 20)])
    lines = table([ceiling, pretrained, short, long]).splitlines()
    assert [line.strip("| ").split(" | ")[2:] for line in lines[2:6]] == [
        ["10.0", "40.0", "50.0", "100.0", "-25.0%"],
        ["60.0", "50.0 (48.0–52.0)", "40.0 (38.0–42.0)", "80.0 (76.0–84.0)", "reference"],
        ["61.0", "60.0 (59.0–61.0)", "30.0 (29.0–31.0)", "60.0 (58.0–62.0)", "+25.0%"],
        ["60.0", "70.0", "20.0", "40.0", "+50.0%"],
    ]
    assert "%" not in table([pretrained])

    draw_scores([ceiling, pretrained, short, long], tmp_path / "scores.png")
    pixels = imread(tmp_path / "scores.png")[:, :, :3]
    grey, blue = (
        np.isclose(pixels, colour, atol=0.004).all(2).sum(1) for colour in (0.549, COLOURS[0][:3])
    )
    assert blue.max() / grey.max() == pytest.approx(30 / 50, abs=0.03)


def job(folder, name, script, after=None):
    command = ["sh", "-c", f'cd "$0" || exit; {script}; echo {name} >>ran; touch {name}', folder]
    return Job(name, [Stage(3, name, command, folder, name)], folder / f"{name}.log", after)


def until(name):
    return f"for n in $(seq 1200); do test -e {name} && break; sleep 0.05; done; test -e {name}"


def test_jobs_run_side_by_side_in_order_and_only_once(tmp_path):
    jobs = [
        job(tmp_path, "a", f"{until('c')} || exit"),
        job(tmp_path, "b", "test $OMP_NUM_THREADS = 1 || exit", after="a"),
        job(tmp_path, "c", "true"),
    ]
    for _ in range(2):
        finished = []
        run_jobs(jobs, 0, 2, lambda done, finished=finished: finished.append(len(done)))
        assert (tmp_path / "ran").read_text().split() == ["c", "a", "b"] and finished == [1, 2, 3]


@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [
        ("echo no room; exit 3", UserError, r"b: no room / stage 3 did not finish .*b\.log"),
        (f"kill {os.getpid()}; {until('saved')}; exit 1", SystemExit, str(128 + signal.SIGTERM)),
    ],
    ids=["failure", "signal"],
)
def test_after_a_failure_or_a_signal_the_others_save_and_none_starts(
    tmp_path, ending, error, message
):
    saver = f"trap 'sleep 0.2; touch saved; exit 143' TERM; touch ready; {until('never')}"
    jobs = [job(tmp_path, "a", saver), job(tmp_path, "b", f"{until('ready')}; {ending}")]
    with pytest.raises(error, match=message):
        run_jobs([*jobs, job(tmp_path, "c", "true")], 0, 2, print)
    assert (tmp_path / "saved").exists() and not (tmp_path / "ran").exists()
