import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import soundfile
import torch
from egs.custom import recipe as custom
from egs.custom.sizing import Device
from egs.librilight.recipe import LibriLight
from egs.librispeech.recipe import LibriSpeech
from egs.options import Options

from egs import __main__ as runner
from egs import stages
from synthetic import make_corpus, write_clips
from ziphubert.cli import label
from ziphubert.cli.arguments import parse
from ziphubert.cli.main import main as ziphubert
from ziphubert.data.index import open_split
from ziphubert.errors import UserError
from ziphubert.export.config import ExportConfig
from ziphubert.labels.store import current_codebook
from ziphubert.train.config import PretrainConfig
from ziphubert.train.finetuning_config import FinetuneConfig
from ziphubert.train.models import open_model

ROOT = Path(__file__).parents[2]
SHORT = "--max-steps 1 --num-workers 0 --tensorboard 0 --sanity-check 0"


def write_texts(path, clips, word="two"):
    path.write_text("path,text\n" + "".join(f"{clip.name},one {word} six\n" for clip in clips))


def steps_of(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["step"] for line in lines if line["split"] == "train"]


def test_a_bare_folder_is_pretrained_on_and_resumes_after_a_stop(tmp_path):
    write_clips(tmp_path / "my audio", 8, seconds=(0.6, 0.9))
    command = [sys.executable, "-m", "egs", "--recipe", "custom", "--audio", "my audio"]
    command += ["--nproc", "1", "--preset", "tiny", "--pretrain-flags"]
    command += [f"{SHORT} --log-interval 1 --keep-last-epochs 2 --max-steps 20"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    folder = tmp_path / "work/custom/tiny/pretrain"

    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        while not (folder / "epoch-1.pt").exists() and process.poll() is None:
            time.sleep(0.02)
        process.terminate()
        first = process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM
    assert "Measuring" in first and "checkpoints of 24 MB" in first
    assert steps_of(folder)[-1] < 20

    second = subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout
    assert "Measuring" not in second and second.count("already done") == 2
    assert "--format safetensors" in second and "no transcripts" in second.rpartition("Stage 6")[2]
    assert (folder.parent / "export/model.safetensors").exists()
    (line,) = {line for line in (first + second).splitlines() if " ziphubert pretrain " in line}
    assert "--max-duration" in line
    assert steps_of(folder) == list(range(1, 21))
    assert len(list(folder.glob("epoch-*.pt"))) == 2


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The custom recipe, with its commands in this process. Returns the commands that ran."""
    ran = []

    def in_process(command):
        ran.append(command[3])
        ziphubert(command[3:])
        return 0, 0

    def run(*flags, memory=10**10, preset="tiny"):
        device = Device("CPU", 1, memory, 1_200_000, 1e6, speed=100)
        monkeypatch.setattr(custom, "measure_device", lambda *_: device)
        ran.clear()
        with contextlib.chdir(tmp_path):
            given = ["--recipe", "custom", "--audio", "audio", "--nproc", "1"]
            given += ["--preset", preset] if preset else []
            runner.main([*given, "--pretrain-flags", SHORT, "--finetune-flags", SHORT, *flags])
        return " ".join(ran)

    monkeypatch.setattr(stages, "_run_to_the_end", in_process)
    return run


def test_the_custom_recipe_follows_its_data_to_a_score(run, tmp_path, capsys):
    clips, table = write_clips(tmp_path / "audio", 5, seconds=(0.6, 0.9)), tmp_path / "t.csv"
    write_texts(table, clips)
    flags, work = ("--transcripts", "t.csv", "--iterations", "2"), tmp_path / "work/custom"
    flags += ("--label-flags", "--teacher none --num-clusters 7 --balanced 1")
    flags += ("--export-flags", "--format safetensors")  # tracing for ONNX takes long
    assert run(*flags) == "prepare label pretrain label pretrain finetune decode export"
    ending = capsys.readouterr().out.rpartition("Stage 6")[2]
    assert all(part in ending for part in (" embed ", "Its export is work/custom/tiny/export"))
    assert all(part in ending for part in ("dev: WER", "said   one two six", "heard", "transcribe"))
    logs = [next(work.glob(f"tiny/{n}/log/*")).read_text() for n in ("pretrain-2", "finetune")]
    assert "ziphubert labels" in logs[0] and "tiny/pretrain-2" in logs[1]
    second = current_codebook(work / "tiny/labels-2")
    assert len(second["centres"]) == 7 and "pretrain" in second["teacher"]

    assert run(*flags, memory=10**7) == ""  # another device changes no flag
    assert "dev: WER" in capsys.readouterr().out

    write_texts(table, clips, "ten")
    assert run(*flags) == "prepare finetune decode export"
    assert "said   one ten six" in capsys.readouterr().out

    clips[0].unlink()
    assert run(*flags, "--stop-stage", "3", "--iterations", "1") == "prepare label pretrain"
    assert sum(len(open_split(work / "manifests", split)) for split in ("train", "dev")) == 4
    assert len(list(work.glob("tiny/pretrain.earlier-*/checkpoint-1.pt"))) == 1


def test_refining_goes_on_from_the_recogniser_and_keeps_what_is_done(run, tmp_path, capsys):
    clips, work = write_clips(tmp_path / "audio", 5, seconds=(0.6, 0.9)), tmp_path / "work/custom"
    write_texts(tmp_path / "t.csv", clips)
    flags = ("--transcripts", "t.csv", "--stop-stage", "5")
    flags += ("--pretrain-flags", f"{SHORT} --pretrained-dir=")
    assert run(*flags) == "prepare label pretrain finetune decode"
    assert run(*flags, "--refine", "1") == "label pretrain finetune decode"
    output = capsys.readouterr().out
    assert "pretrain-refined-1 about" in output
    assert "The recogniser is work/custom/tiny/finetune-refined-1." in output
    assert "tiny/finetune/" in current_codebook(work / "tiny/labels-refined-1")["teacher"]
    chain = ["finetune", "pretrain-refined-1", "finetune-refined-1"]
    for before, after in pairwise(work / "tiny" / name for name in chain):
        ended, began = (open_model(path) for path in (before, after / "checkpoint-0.pt"))
        torch.testing.assert_close(began.encoder_weights(), ended.encoder_weights())
    assert run(*flags, "--refine", "1") == run(*flags) == ""


def test_later_transcripts_keep_the_pretraining_unless_it_heard_their_test_set(run, tmp_path):
    clips = write_clips(tmp_path / "audio", 5, seconds=(0.6, 0.9))
    soundfile.write(clips[0], soundfile.read(clips[0])[0], 8000)  # so that it is converted
    assert run("--stop-stage", "3") == "prepare label pretrain"
    rows = "path,start,end,text,split\n" + "".join(f"{c.name},0,0.5,one,\n" for c in clips[:3])
    (tmp_path / "t.csv").write_text(rows)
    clips[0].touch()
    flags = ("--transcripts", "t.csv", "--stop-stage")
    assert run(*flags, "4") == "prepare finetune"
    (kept,) = tmp_path.glob("work/custom/manifests/pretraining-*")
    for index in (open_split(kept, split) for split in ("train", "dev")):
        assert all(len(index.read(i)) > 8000 for i in range(len(index)))

    (tmp_path / "t.csv").write_text(f"{rows}{clips[4].name},,,two,test\n")
    assert run(*flags, "3") == "prepare label pretrain"


def test_a_text_beside_a_recording_is_noticed(run, tmp_path):
    (clip,) = write_clips(tmp_path / "audio", 1)
    assert [run("--stop-stage", "1") for _ in range(2)] == ["prepare", ""]
    clip.with_suffix(".txt").write_text("hello")
    assert run("--stop-stage", "1") == "prepare"
    assert open_split(tmp_path / "work/custom/manifests", "train").text(0) == "hello"


def test_labelling_elsewhere_does_not_fix_the_sizing(run, tmp_path, capsys):
    write_clips(tmp_path / "audio", 3)
    assert run("--stop-stage", "2") == "prepare label"
    assert "Plan for" in capsys.readouterr().out
    assert not (tmp_path / "work/custom/sizing").exists()


def test_a_small_corpus_gets_the_mel_front_end_and_balanced_labels(run, tmp_path):
    write_clips(tmp_path / "audio", 3)
    assert run("--stop-stage", "3", preset=None) == "prepare label pretrain"
    work = tmp_path / "work/custom"
    assert open_model(work / "tiny-mel/pretrain").settings["front_end_type"] == "mel"
    assert current_codebook(work / "manifests/labels")["features"] == "balanced-mfcc"


@pytest.mark.parametrize("small_at_first", [False, True])
def test_labels_keep_their_kind_when_the_choice_changes(run, tmp_path, monkeypatch, small_at_first):
    write_clips(tmp_path / "audio", 3)
    monkeypatch.setattr(custom.sizing, "is_small", lambda _: small_at_first)
    assert run("--stop-stage", "2") == "prepare label"
    monkeypatch.setattr(custom.sizing, "is_small", lambda _: not small_at_first)
    assert run("--stop-stage", "3") == "pretrain"


def test_a_starting_model_brings_its_preset_and_may_teach(run, tmp_path):
    write_clips(tmp_path / "audio", 3)
    run("--stop-stage", "3")
    (tmp_path / "l.toml").write_text('teacher = "work/custom/tiny/pretrain"')
    flags = ["--pretrain-flags", f"{SHORT} --pretrained-dir work/custom/tiny/pretrain"]
    flags += ["--label-flags", "--config l.toml", "--work-dir", "next", "--stop-stage", "3"]
    assert run(*flags, preset=None) == "prepare label pretrain"
    assert open_model(tmp_path / "next/tiny/pretrain").settings["feature_grad_mult"] == 0.1


def test_an_export_that_the_mel_model_lacks_is_refused_before_training(run, tmp_path):
    write_clips(tmp_path / "audio", 3)
    with pytest.raises(UserError, match=r"give --preset tiny$"):
        run("--export-flags", "--format icefall", preset=None)
    assert not list(tmp_path.rglob("*.pt"))


def test_flags_that_conflict_show_before_any_training(run, tmp_path):
    write_texts(tmp_path / "t.csv", write_clips(tmp_path / "audio", 3))
    with pytest.raises(UserError, match="not both"):
        run("--transcripts", "t.csv", "--finetune-flags", "--use-fp16 1 --use-bf16 1")
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe custom", "needs --audio FOLDER"),
        ("--recipe custom --audio typo", "typo: no such folder"),
        ("--recipe librispeech --transcripts t.csv", "takes no --transcripts"),
        ("--recipe librispeech --finetune-flags=--max-step=3", "finetune-flags: .*--max-steps"),
        ("--recipe librilight --decode-flags=--avg=many", "decode-flags: --avg must be a whole"),
        ("--export-flags=--format=zip", "export-flags: --format must be one of"),
        ("--recipe mine", "must be one of .*custom, demo"),
        ("--recipe custom --stage 4 --stop-stage 3", "--stage is after --stop-stage"),
        ("--recipe custom --pretrain-flags=--exp-dir=x", "cannot hold --exp-dir"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(tmp_path, flags, message):
    with contextlib.chdir(tmp_path), pytest.raises(UserError, match=message):
        runner.main(flags.split())
    assert not list(tmp_path.iterdir())


def test_the_early_check_leaves_the_number_of_ranks_to_the_command():
    assert Options(nproc=4, pretrain_flags="--world-size 4").nproc == 4


@pytest.mark.parametrize(
    ("kind", "preset", "step"),
    [(LibriSpeech, None, 4800), (LibriSpeech, "base-mel", 4800), (LibriLight, None, 11200)],
)
def test_the_published_recipes_keep_their_step_on_eight_gpus(tmp_path, kind, preset, step):
    """Walks the stages without running them, on manifests and labels that are already there."""
    manifests = make_corpus(tmp_path, count=3)
    (tmp_path / "audio/clip-0000.txt").write_text("ONE")
    ziphubert(["prepare", str(tmp_path / "audio"), "--manifest-dir", str(tmp_path / "texts")])
    recipe = kind(Options(kind.__name__.lower(), preset=preset, work_dir=tmp_path, nproc=8))
    recipe.manifests, recipe.transcribed, flags = manifests, tmp_path / "texts", {}
    for stage in recipe.stages():
        words = list(map(str, stage.command))
        if stage.number >= 2:
            assert ("--nproc-per-node=8" in words) == (stage.number <= 4)
            flags[stage.title] = words[words.index("ziphubert") + 2 :]
            stage.folder.mkdir(parents=True, exist_ok=True)
            (stage.folder / "metrics.jsonl").touch()

    def settings(kind, words):
        return parse(kind, words, prog="ziphubert", description=None)

    assert settings(ExportConfig, flags["export"]).format == "onnx"
    labels = settings(label.Settings, flags["label"])
    assert (labels.layer, labels.num_clusters) == (9, 500)
    loop = settings(PretrainConfig, flags["pretrain"]).training
    assert 8 * loop.accum_grad * loop.batches.max_duration == step
    tuning = settings(FinetuneConfig, [*flags["finetune"], "--pretrained-dir=", "--preset=base"])
    assert (tuning.full_libri, tuning.tokens.vocab_size) == (False, 500)
