import shutil
from pathlib import Path

import numpy as np
import pytest
from egs.custom import sizing
from egs.custom.forecast import Forecast, check_disk
from hypothesis import given, settings
from hypothesis import strategies as st

from ziphubert.data.plan import Planner
from ziphubert.errors import UserError
from ziphubert.settings import build, read_preset
from ziphubert.train.config import LoopConfig


def device(processes=1, gigabytes=80, parameters=95_000_000):
    return sizing.Device("test", processes, gigabytes * 10**9, parameters, 20e6, speed=1000)


def loop_config(preset, command, sized):
    return build(LoopConfig, read_preset(preset, [command]) | sized | {"exp_dir": "nowhere"})


@pytest.mark.parametrize(
    ("hours", "gpus", "preset"),
    [
        (500, 0, "tiny-mel"),
        (1, 8, "tiny-mel"),
        (50, 1, "small-mel"),
        (500, 1, "base"),
        (6e4, 8, "large"),
    ],
)
def test_the_model_follows_the_corpus_and_the_device(hours, gpus, preset):
    assert sizing.choose_preset(hours, gpus) == preset


def test_librispeech_on_four_large_gpus_gets_the_published_run():
    sized, processes = sizing.size_pretraining(np.full(281_241, 12.3), "base", device(4))
    config = loop_config("base", "pretrain", sized)
    published = build(LoopConfig, {"exp_dir": "nowhere"})
    assert processes == 4
    for name in ("batches", "accum_grad", "learning_rate", "num_epochs", "ref_duration"):
        assert getattr(config, name) == getattr(published, name)


@pytest.mark.parametrize("hours", [0.2, 1, 5])
def test_a_short_fine_tuning_of_base_outlasts_the_regularisers_schedules(hours):
    sized, _ = sizing.size_finetuning(np.full(int(hours * 360), 10.0), "base", device())
    config = loop_config("base", "finetune", sized)
    assert hours * 3600 * config.num_epochs / config.ref_duration > 25_000


def test_a_small_gpu_keeps_the_step_and_accumulates():
    sized, _ = sizing.size_pretraining(np.full(281_241, 12.3), "base", device(1, gigabytes=8))
    assert sized["max_duration"] < 100
    assert sized["max_duration"] * sized["accum_grad"] == pytest.approx(4800, rel=0.02)


@settings(max_examples=80)
@given(
    count=st.sampled_from([1, 2, 7, 100, 5000]),
    longest=st.floats(0.2, 110),
    spread=st.floats(0.1, 1),
    preset=st.sampled_from(["tiny", "small", "base", "large"]),
    gpus=st.sampled_from([1, 2, 8]),
    gigabytes=st.sampled_from([4, 80]),
)
def test_any_corpus_gets_steps_and_uses_its_audio(count, longest, spread, preset, gpus, gigabytes):
    seconds = np.linspace(spread * longest, longest, count)
    samples = (seconds * 16000).astype(int)
    for command in ("pretrain", "finetune"):
        size = sizing.size_pretraining if command == "pretrain" else sizing.size_finetuning
        sized, processes = size(seconds, preset, device(gpus, gigabytes))
        config = loop_config(preset, command, sized)
        budget = int(config.batches.max_duration * 16000)
        if command == "pretrain":
            used = samples[samples >= sized["min_keep_size"]]
            crop = min(budget, read_preset(preset).get("max_sample_size", 250000))
            sizes, share = np.minimum(used, crop), 0.94
        else:
            sizes = used = samples[samples <= min(budget, sized.get("max_keep_size", 480000))]
            share = 0.49
        assert used.sum() >= share * samples.sum()
        planner = Planner(np.arange(len(used)), sizes, config.batches, seed=0)
        steps = len(planner) // (config.accum_grad * processes) * config.num_epochs
        assert 1 <= processes <= gpus
        assert config.learning_rate.warmup_batches < steps / 2


def test_the_forecast_and_a_disk_that_is_too_small(tmp_path):
    config = loop_config("base", "pretrain", {"num_epochs": 100, "keep_last_epochs": 10})
    forecast = Forecast.of("pretrain", config, 480_000, 4, device(4))
    assert str(forecast).endswith(
        "10000 steps of 4800 s: 3.3 h, and up to 26.6 GB for 14 checkpoints of 1.9 GB"
    )
    free = shutil.disk_usage(tmp_path).free
    assert "free" in check_disk([Forecast("a", Path("none"), 1, 1, 1, 1, free // 4)], tmp_path)
    with pytest.raises(UserError, match=r"the checkpoints need up to .* free"):
        check_disk([Forecast("a", Path("none"), 1, 1, 1, 8, free // 4)], tmp_path)
