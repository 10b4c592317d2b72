"""A replayed Zipformer gives the eager one's loss, gradients and metrics."""

import numpy as np
import pytest
import torch

import golden
from golden import DEVICE, error
from recording import record_without_a_gpu
from ziphubert.data.batching import MaskConfig
from ziphubert.train import recorded, step
from ziphubert.train.pretraining_data import masked_batch
from ziphubert.train.ranks import Ranks
from ziphubert.train.step import Stepper
from ziphubert.train.task import Batch

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def recording(monkeypatch):
    record_without_a_gpu(monkeypatch)
    monkeypatch.setattr(step, "compile_fusable", lambda function: function)


def compiled_stepper(dtype=torch.float32, **changes):
    model = golden.model("tiny", **changes)
    for name, parameter in model.named_parameters():
        if "self_attn_weights.in_proj" in name:
            parameter.data *= 4  # so that the score penalty has work to do
    stepper = Stepper(model, Ranks(DEVICE), dtype)
    stepper.compile()
    return stepper


def batch_of(stepper, rows, frames, seed):
    wave, labels = 0.1 * torch.randn(rows, 320 * frames + 80), torch.randint(23, (rows, frames))
    rng = np.random.default_rng(seed)
    return Batch(
        masked_batch(wave, labels, rng, stepper.model.config, MaskConfig()), ["a"], 1, seed
    )


def outcome(stepper, batch, batch_count, *, eager, every_site):
    stepper.optimizer.zero_grad()
    draws = stepper.draw(batch, batch_count, 2)
    if every_site:
        draws.firing = set(stepper.regularisers.gates)
    loss = stepper.backward(batch, draws, eager=eager)["loss"]
    return loss, stepper.optimizer.grads.clone(), draws.metrics


def assert_replay_is_eager(stepper, batch, batch_count=0.0, *, every_site=False, limit=2e-4):
    (loss, grads, metrics), (eager_loss, eager_grads, eager_metrics) = (
        outcome(stepper, batch, batch_count, eager=eager, every_site=every_site)
        for eager in (False, True)
    )
    assert error(loss, eager_loss) < limit
    assert (grads - eager_grads).norm() < limit * eager_grads.norm()
    assert metrics.keys() == eager_metrics.keys() != set()
    assert all(error(metrics[site], eager_metrics[site]) < limit for site in metrics)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_recording_serves_every_draw_schedule_and_nearby_length(checkpointing):
    stepper = compiled_stepper(checkpoint_activations=checkpointing)
    shapes = [(3, 40), (2, 70), (3, 64), (4, 90), (3, 33), (2, 65)]
    for seed, (rows, frames) in enumerate(shapes):
        batch = batch_of(stepper, rows, frames, seed)
        assert_replay_is_eager(stepper, batch, 3000.0 * seed, every_site=seed in (2, 3))
        stepper.optimizer.grads.normal_()
        stepper.optimizer.step(0.01)  # a replay must read the new weights
    assert [shape[:2] for shape in stepper.recorded.recordings] == [(3, 64), (2, 96), (4, 96)]


def test_a_recording_in_half_precision():
    stepper = compiled_stepper(torch.bfloat16)
    assert_replay_is_eager(stepper, batch_of(stepper, 3, 64, 1), limit=0.1)


def test_replays_add_to_the_gradients():
    stepper = compiled_stepper()
    batch = batch_of(stepper, 2, 40, 0)
    once = outcome(stepper, batch, 0.0, eager=False, every_site=False)[1]
    stepper.backward(batch, stepper.draw(batch, 0.0, 2))
    assert error(stepper.optimizer.grads, 2 * once) < 1e-5


def test_shapes_beyond_the_limit_run_unrecorded(monkeypatch):
    monkeypatch.setattr(recorded, "MAX_RECORDINGS", 1)
    stepper = compiled_stepper()
    for rows in (2, 3):
        assert_replay_is_eager(stepper, batch_of(stepper, rows, 40, rows))
    assert len(stepper.recorded.recordings) == 1
