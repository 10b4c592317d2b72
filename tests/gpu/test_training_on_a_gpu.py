"""Training on a CUDA device, with torch and numpy alone. `--without-gpu` rehearses it on a CPU."""

import subprocess

import numpy as np
import pytest
import torch
import torch.distributed as dist
from benchmarks import generated_run

import golden
import runs
from golden import DEVICE
from ziphubert.data.batching import MaskConfig
from ziphubert.train import loop
from ziphubert.train.pretraining_data import masked_batch
from ziphubert.train.ranks import Ranks, local_device
from ziphubert.train.status import StepInput
from ziphubert.train.step import Stepper
from ziphubert.train.task import Batch

pytestmark = pytest.mark.gpu

FLAGS = ["--log-interval=10", "--max-duration=9", "--tensorboard=0", "--average-period=5"]
FLAGS += ["--num-encoder-layers=2", "--downsampling-factor=2", "--encoder-dim=96"]
FLAGS += [
    "--encoder-unmasked-dim=64",
    "--feedforward-dim=128",
    "--num-workers=1",
    "--batch-shapes=1",
]
PRECISIONS = ["--use-bf16=0", "--use-bf16=1", "--use-fp16=1"]


@pytest.fixture(autouse=True)
def needs_a_gpu(request):
    if DEVICE.type != "cuda" and not request.config.getoption("--without-gpu"):
        pytest.skip("there is no GPU")


def losses(exp, steps, *flags):
    generated_run.main(generated_run.arguments(str(exp), *FLAGS, f"--max-steps={steps}", *flags))
    return np.array([record["loss_m_0"] for record in runs.metrics(exp)])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_resumed_run_learns_as_an_unbroken_one(tmp_path, precision):
    whole = losses(tmp_path / "whole", 60, precision)
    losses(tmp_path / "parts", 30, precision)
    assert whole[-1] < 0.8 * whole[0]
    # A GPU adds some gradients in no fixed order, so the runs are close and not equal.
    np.testing.assert_allclose(losses(tmp_path / "parts", 60, precision), whole, rtol=0.05)


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_the_compiled_run_follows_the_eager_one(tmp_path, precision):
    eager = losses(tmp_path / "eager", 60, precision)
    fast = losses(tmp_path / "fast", 60, precision, "--compile=1")
    np.testing.assert_allclose(fast, eager, rtol=0.05)


def test_no_call_of_a_step_synchronises(tmp_path, monkeypatch):
    def step(*arguments):
        set_mode("error")
        try:
            real_step(*arguments)
        finally:
            set_mode("default")

    real_step = loop.Loop._step
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else str
    monkeypatch.setattr(loop.Loop, "_step", step)
    assert len(losses(tmp_path, 10, "--use-fp16=1")) == 2


def one_step(stepper):
    torch.manual_seed(0)
    wave, labels = 0.1 * torch.randn(3, 320 * 40 + 80), torch.randint(23, (3, 40))
    rng = np.random.default_rng(0)
    batch = Batch(masked_batch(wave, labels, rng, stepper.model.config, MaskConfig()), ["a"], 1, 0)
    return stepper.step(StepInput(1, 1, 0, 0.01, 0.0, [batch, batch], [])).read()


def test_a_float16_overflow_changes_no_weight_and_halves_the_scale():
    stepper = Stepper(golden.model("tiny"), Ranks(local_device()), torch.float16)
    before = stepper.optimizer.weights.clone()
    stepper.loss_scale.scale.fill_(2.0**30)
    status = one_step(stepper)
    assert (status.applied, status.backed_off) == (False, True)
    assert stepper.loss_scale.scale == 2.0**29
    assert torch.equal(stepper.optimizer.weights, before)


def test_a_step_through_nccl_equals_a_step_alone(tmp_path, monkeypatch):
    """NCCL allows one rank on a GPU, so this group has one, and the step is told of two."""
    device = local_device()
    alone = one_step(Stepper(golden.model("tiny"), Ranks(device), torch.float32))
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, runs.ENV["GLOO_SOCKET_IFNAME"])
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        shared = one_step(Stepper(golden.model("tiny"), Ranks(device, 0, 2), torch.float32))
    finally:
        dist.destroy_process_group()
    assert shared.applied
    assert shared.grad_norm == pytest.approx(alone.grad_norm, rel=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="there is one GPU")
def test_two_ranks_learn_and_resume_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT / "ssl"))
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, runs.ENV["GLOO_SOCKET_IFNAME"])
    for flags in (["--max-steps=30"], ["--max-steps=60", "--compile=1"]):
        command = generated_run.command(str(tmp_path), *FLAGS, *flags)
        subprocess.run([*runs.torchrun(2), *command], cwd=runs.ROOT, check=True)
    first, *_, last = runs.metrics(tmp_path)
    assert last["loss_m_0"] < 0.8 * first["loss_m_0"]
    assert "Resuming from" in runs.logs(tmp_path)
