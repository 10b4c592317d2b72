"""`--compile` and `--batch-shapes` in whole runs."""

import pytest
import torch
from torch._inductor.exc import TritonMissing
from torch.utils._python_dispatch import TorchDispatchMode

from runs import load, metrics, pretrain
from ziphubert.errors import UserError
from ziphubert.train import compiled
from ziphubert.train.config import CheckpointConfig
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
    monkeypatch.setattr(compiled, "BACKEND", backend)
    return seen


def test_a_run_compiles_once_for_each_shape_and_trains_as_the_eager_one(corpus, tmp_path, graphs):
    flags = [*ONE_STACK, "--batch-shapes", 2, "--num-epochs", 2, "--ref-duration", 0.01]
    flags += ["--checkpoint-activations", 1]
    eager = pretrain(corpus, tmp_path / "eager", *flags)
    assert not graphs
    fast = pretrain(corpus, tmp_path / "fast", *flags, "--compile", 1)
    assert len(graphs) == 2 + 1  # both layers share a shape's; the last is the optimiser's
    assert metrics(fast)[-1]["batch_count"] > 8000
    idle = [load(run / "epoch-2.pt")["regularisers"][0]["idle"] for run in (eager, fast)]
    assert idle[0] == idle[1] != []
    # Not the weights: the keys' bias has no true gradient, so the optimiser amplifies its rounding.
    for name in ("loss", "grad_norm"):
        expected, got = ([record[name] for record in metrics(run)] for run in (eager, fast))
        assert got == pytest.approx(expected, rel=1e-3)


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
        pretrain(corpus, exp, "--max-steps", 3, "--compile", 1)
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
