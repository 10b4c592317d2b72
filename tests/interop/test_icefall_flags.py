"""Every flag of icefall's pretrain.py, finetune.py and decode.py, as `name=default`."""

import importlib
import logging
import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runs
from ziphubert.cli.arguments import parse
from ziphubert.data.mask_config import VariedMaskConfig
from ziphubert.data.masks import channel_mask, frame_mask
from ziphubert.errors import UserError
from ziphubert.settings import flatten

SHAPE = """num-encoder-layers=2,2,3,4,3,2 downsampling-factor=1,2,4,8,4,2
feedforward-dim=512,768,1024,1536,1024,768 num-heads=4,4,4,8,4,4
encoder-dim=192,256,384,512,384,256 encoder-unmasked-dim=192,192,256,256,256,192
cnn-module-kernel=31,31,15,15,15,31 query-head-dim=32 value-head-dim=12 pos-head-dim=4 pos-dim=48
'conv-feature-layers=[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2' extractor-mode=default
conv-bias=false do-normalize=true """
NOISE = """feature-grad-mult=1.0 dropout-input=0 mask-prob=0.65 mask-length=10 mask-channel-prob=0
mask-channel-length=10 checkpoint-activations=false mask-selection=static mask-other=0
no-mask-overlap=false mask-min-space=1 mask-channel-selection=static mask-channel-other=0
no-mask-channel-overlap=false mask-channel-min-space=1 """
PREDICTION = (
    "num-classes=504 logit-temp=0.1 pred-masked-weight=1 pred-nomask-weight=0 loss-weights=10 "
)
CHECKED = "sample-rate=16000 skip-masked=false skip-nomask=false "
LEFTOVERS = """dropout-features=0 untie-final-proj=false required-seq-len-multiple=2 attn-type=
pos-enc-type=abs """
SAMPLER = """num-workers=2 full-libri=true bucketing-sampler=true num-buckets=30 shuffle=true
drop-last=true """
TRAINING = """max-duration=200 start-epoch=1 start-batch=0 ref-duration=600 use-fp16=false seed=42
save-every-n=100000 keep-last-k=30 average-period=200 tensorboard=true print-diagnostics=false
sanity-check=false inf-check=false """
HEADS = "use-transducer=true use-ctc=false decoder-dim=512 joiner-dim=512 context-size=2 "
BPE = "bpe-model=data/lang_bpe_500/bpe.model "

IN_PRESET = {
    "pretrain": f"""{SHAPE} {NOISE} {PREDICTION} {SAMPLER} {TRAINING} min-keep-size=32000
max-keep-size=none max-sample-size=250000 random-crop=true num-epochs=400 base-lr=0.045
lr-batches=7500 lr-epochs=10.5 warmup-batches=5000 warmup-start=0 accum-grad=4""",
    "finetune": f"""{SHAPE} {NOISE} {SAMPLER} {TRAINING} {HEADS} num-epochs=222 base-lr=0.001
lr-batches=100000 lr-epochs=100 accum-grad=1 prune-range=5 lm-scale=0.25 am-scale=0
simple-loss-scale=0.5 ctc-loss-scale=0.2""",
}
SETTINGS = {
    "pretrain": IN_PRESET["pretrain"] + " label-rate=50",
    "finetune": f"{IN_PRESET['finetune']} {BPE} pretrained-dir=",
    "decode": f"""{BPE} max-duration=200 epoch=30 iter=0 avg=15 use-averaged-model=true
decoding-method=greedy_search max-sym-per-frame=1 beam-size=4 beam=20 max-contexts=8 max-states=64
ngram-lm-scale=0.01 context-file=words.txt context-score=2""",
}
SILENT = {
    "pretrain": CHECKED + "world-size=1",
    "finetune": "world-size=1",
    "decode": "use-shallow-fusion=false",
}
NOTED = {
    "pretrain": f"{LEFTOVERS} master-port=12354",
    "finetune": f"{LEFTOVERS} {PREDICTION} {CHECKED} label-rate=50 master-port=12354",
    "decode": f"""{LEFTOVERS} {PREDICTION} {CHECKED} {SHAPE} {NOISE} {SAMPLER} {HEADS}
label-rate=50 transformer-lm-exp-dir=lm""",
}
CAUSAL = "causal=1 chunk-size=16 left-context-frames=64 "
REFUSED = {
    "pretrain": CAUSAL + "world-size=4 sample-rate=8000",
    "finetune": CAUSAL + "world-size=4",
    "decode": f"""{CAUSAL} num-paths=200 nbest-scale=0.5 lang-dir=data/lang_bpe_500 tokens-ngram=2
backoff-id=500 use-shallow-fusion=true lm-type=rnn lm-scale=0.3 lm-exp-dir=lm lm-epoch=7 lm-avg=1
lm-vocab-size=500 rnn-lm-embedding-dim=2048 rnn-lm-hidden-dim=2048 rnn-lm-num-layers=3
rnn-lm-tie-weights=true transformer-lm-dim-feedforward=2048 transformer-lm-encoder-dim=768
transformer-lm-embedding-dim=768 transformer-lm-nhead=8 transformer-lm-num-layers=16
transformer-lm-tie-weights=true""",
}


def flags(text):
    return [f"--{word}" for word in shlex.split(text)]


def settings(command, *more, preset="icefall"):
    first = ["--manifest-dir=m", "--exp-dir=e", *[f"--preset={preset}"] * (command != "decode")]
    cls = importlib.import_module(f"ziphubert.cli.{command}").Settings
    return flatten(parse(cls, [*first, *more], prog=f"ziphubert {command}", description=None))


@pytest.mark.parametrize("command", SETTINGS)
def test_every_flag_is_a_setting_or_noted_or_refused(command, caplog):
    caplog.set_level(logging.INFO)
    plain = settings(command)
    for flag in flags(SETTINGS[command]):
        assert flag[2:].split("=")[0].replace("-", "_") in settings(command, flag)
    assert settings(command, *flags(SILENT[command]), "--causal=0") == plain
    assert not caplog.text
    assert settings(command, *flags(NOTED[command])) == plain
    assert set(re.findall(r"--[\w-]+", caplog.text)) == {
        flag.split("=")[0] for flag in flags(NOTED[command])
    }
    for flag in flags(REFUSED[command]):
        with pytest.raises(
            UserError, match=rf"^{flag.split('=')[0]}.*(leave it|give|use|torchrun)"
        ):
            settings(command, flag)


@pytest.mark.parametrize("command", IN_PRESET)
def test_the_preset_has_icefalls_defaults(command):
    assert settings(command) == settings(command, *flags(IN_PRESET[command]))


def test_a_skipped_loss_has_no_weight():
    both = ["--pred-nomask-weight=0.5", "--pred-masked-weight=2"]
    for flag, weights in (("--skip-masked=1", (0, 0.5)), ("--skip_nomask=True", (2, 0))):
        flat = settings("pretrain", *both, flag)
        assert (flat["pred_masked_weight"], flat["pred_nomask_weight"]) == weights


def test_the_documented_command_has_the_published_settings(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    readme = (runs.ROOT / "README.md").read_text()
    command = re.search(r"pretrain\.py (--world-size.*?)```", readme, re.S)
    typed = settings("pretrain", *command[1].replace("\\", "").split(), preset="base")
    base = settings("pretrain", preset="base")
    changed = {name for name in typed if typed[name] != base[name]}
    assert changed == {"exp_dir", "manifest_dir", "start_epoch", "use_fp16", "inf_check"}


def runs_of(mask):
    """The lengths of the masked stretches, and of the gaps between them."""
    lengths = np.diff(np.flatnonzero(np.diff(mask, prepend=False, append=False)))
    return lengths[::2], lengths[1::2]


@pytest.mark.parametrize(
    ("selection", "other", "mean", "deviation"),
    [("static", 0, 10, 0), ("uniform", 4, 12, 4.9), ("normal", 2, 10, 2), ("poisson", 0, 10, 3.16)],
)
def test_spans_follow_their_law_along_either_axis(selection, other, mean, deviation):
    rng, size = np.random.default_rng(0), 50000
    time = VariedMaskConfig(0.3, 10, True, 0, 10, selection, other, True, 3)
    channels = VariedMaskConfig(
        0, 10, True, 0.3, 10, "static", 0, False, 1, selection, other, True, 3
    )
    for mask in (frame_mask(rng, np.array([size]), time), channel_mask(rng, 1, size, channels)):
        lengths, gaps = runs_of(mask[0])
        assert len(lengths) == pytest.approx(0.3 * size / 10, abs=2)
        assert (lengths.mean(), lengths.std()) == pytest.approx((mean, deviation), rel=0.05)
        assert gaps.min() == 3
        assert mask[0, : size // 2].mean() == pytest.approx(mask.mean(), abs=0.02)


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=4),
    st.floats(0.01, 1),
    st.integers(1, 30),
    st.sampled_from(["static", "uniform", "normal", "poisson"]),
    st.booleans(),
    st.integers(0, 70),
)
def test_any_variant_leaves_a_frame_visible(lengths, prob, span, selection, apart, gap):
    config = VariedMaskConfig(prob, span, False, 0, 10, selection, 0, apart, gap)
    mask = frame_mask(np.random.default_rng(0), np.array(lengths), config)
    for row, length in zip(mask, lengths, strict=True):
        assert not row[:length].all()
        assert not row[length:].any()
        assert not apart or (runs_of(row)[1] >= gap).all()
