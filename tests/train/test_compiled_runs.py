"""`--compile` and `--batch-shapes` in whole runs."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch._inductor.exc import TritonMissing
from torch.utils._python_dispatch import TorchDispatchMode

from recording import record_without_a_gpu
from runs import (
    assert_close_training,
    assert_ranks_agree,
    assert_same_training,
    journal,
    load,
    metrics,
    pretrain,
    run,
)
from ziphubert.cli.arguments import parse
from ziphubert.errors import UserError
from ziphubert.train import compiled, recorded, step
from ziphubert.train.bench import Workload
from ziphubert.train.config import BenchConfig, CheckpointConfig
from ziphubert.train.experiment import Experiment
from ziphubert.train.rewind import Rewind
from ziphubert.train.scaled_adam import ScaledAdam

ONE_STACK = ["--num-encoder-layers", 2, "--downsampling-factor", 2, "--encoder-dim", 16]


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that is compiled."""
    seen = []

    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled.compile_fusable.cache_clear()
    monkeypatch.setattr(compiled, "BACKEND", backend)
    yield seen
    compiled.compile_fusable.cache_clear()


def test_a_run_trains_as_the_eager_one_and_its_compilations_end(corpus, tmp_path, graphs):
    flags = [*ONE_STACK, "--ref-duration", 0.01, "--checkpoint-activations", 1]
    eager = pretrain(corpus, tmp_path / "eager", *flags, "--num-epochs", 2)
    assert not graphs
    pretrain(corpus, tmp_path / "fast", *flags, "--num-epochs", 1, "--compile", 1)
    count = len(graphs)
    fast = pretrain(corpus, tmp_path / "fast", *flags, "--num-epochs", 2, "--compile", 1)
    assert 10 < len(graphs) == count < 40
    assert metrics(fast)[-1]["batch_count"] > 8000
    assert_close_training(fast, eager)


def test_a_recorded_run_trains_as_the_eager_one_and_resumes_exactly(corpus, tmp_path, monkeypatch):
    flags = ["--num-epochs", 2, "--ref-duration", 0.01, "--accum-grad", 2]
    eager = pretrain(corpus, tmp_path / "eager", *flags)
    replays = record_without_a_gpu(monkeypatch)
    fast = pretrain(corpus, tmp_path / "fast", *flags, "--compile", 1)
    assert len(replays) > 2 * len(metrics(fast))
    assert_close_training(fast, eager)
    pretrain(corpus, tmp_path / "parts", *flags, "--compile", 1, "--max-steps", 3)
    parts = pretrain(corpus, tmp_path / "parts", *flags, "--compile", 1)
    assert_same_training(parts / "epoch-2.pt", fast / "epoch-2.pt")


def test_two_ranks_share_the_gradients_of_their_recordings(corpus, tmp_path):
    flags = ["--num-epochs", 2, "--accum-grad", 2]
    run(corpus, tmp_path / "eager", *flags, ranks=2)
    fast = tmp_path / "fast"
    run(corpus, fast, *flags, "--compile", 1, ranks=2, fault={"recorded": True})
    assert_ranks_agree(fast, 2)
    assert all(entry["recordings"] for entry in journal(fast))
    assert_close_training(fast, tmp_path / "eager")


@pytest.mark.parametrize("flag", ["--use-bf16=1", "--checkpoint-activations=1"])
def test_nothing_compiles_within_a_recording(monkeypatch, graphs, flag):
    class Recorder:
        def __init__(self, device):
            self.trial, self.cut = nullcontext, str

        @contextmanager
        def recording(self, label):
            with torch.compiler.set_stance("fail_on_recompile"):
                yield []

    monkeypatch.setattr(step, "RECORDING_DEVICES", ("cpu",))
    monkeypatch.setattr(recorded, "Recorder", Recorder)
    flags = ["--preset=tiny", "--rows=3", "--seconds=1", "--compile=1", *ONE_STACK]
    flags += ["--encoder-unmasked-dim=16", "--feedforward-dim=24", flag]
    work = Workload(parse(BenchConfig, list(map(str, flags)), prog="", description=""))
    work.forward_backward()
    assert len(graphs) > 10 and work.stepper.recorded.recordings


@pytest.mark.parametrize("error", [OSError("Cannot find a compiler"), TritonMissing(None)])
def test_a_missing_compiler_is_one_line(monkeypatch, error):
    def backend(*_):
        raise error

    monkeypatch.setattr(compiled, "BACKEND", backend)
    with pytest.raises(UserError, match=r"Cannot find a .*--compile 0"):
        compiled.compile_whole(lambda x: x + 1)(torch.ones(2))


def test_shapes_cannot_change_within_an_epoch_of_a_run_that_does_not_record_them(corpus, exp):
    path = pretrain(corpus, exp, "--max-steps", 2) / "checkpoint-2.pt"
    content = load(path)
    del content["settings"]["batch_shapes"], content["settings"]["compile"]
    torch.save(content, path)
    with pytest.raises(SystemExit, match=r"--batch-shapes from .* to 3 in the middle of epoch 1"):
        pretrain(corpus, exp, "--max-steps", 3, "--batch-shapes", 3)
    assert metrics(pretrain(corpus, exp, "--max-steps", 3))[-1]["step"] == 3


def test_the_optimisers_calls_do_not_grow_with_the_model():
    class Calls(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += 1
            return op(*args, **(kwargs or {}))

    def calls(tensors):
        optimizer = ScaledAdam((str(n), torch.nn.Parameter(torch.ones(n + 1))) for n in tensors)
        with Calls() as counter:
            optimizer.step(0.01)
        return counter.count

    assert calls(range(2)) == calls(range(300)) < 170


def test_switching_compilation_does_not_repeat_a_rewind(tmp_path):
    def rewind(compile):
        return Rewind(Experiment(tmp_path), CheckpointConfig(start_epoch=2), {"compile": compile})

    assert rewind(True).settings == rewind(False).settings
