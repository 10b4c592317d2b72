"""What CUDA graphs do, on a CPU: a replay repeats the recorded calls on the recorded memory."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ziphubert.train import recorded, step


class CpuRecorder(TorchDispatchMode):
    trial = nullcontext

    def __init__(self, device):
        super().__init__()

    @contextmanager
    def recording(self, label):
        self.pieces = []
        self.cut(label)
        with self:
            yield self.pieces

    def cut(self, label):
        self.calls = []
        self.pieces.append((label, partial(replay, self.calls)))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags, f"{op} cannot be recorded"
        kwargs, schema = kwargs or {}, op._schema
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        # Aliases, so that autograd sees no further user of a tensor.
        call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        if schema.is_mutable:  # as on a GPU, recording changes nothing
            self.calls.append((op, *call, []))
            return args[0] if schema.returns else None
        results = op(*args, **kwargs)
        places = [None if result is None else result.detach() for result in tree_leaves(results)]
        self.calls.append((op, *call, places))
        return results


@torch.no_grad()
def replay(calls):
    with torch.autocast("cpu", enabled=False):
        for op, args, kwargs, places in calls:
            for place, result in zip(places, tree_leaves(op(*args, **kwargs)), strict=False):
                if place is not None:
                    place.copy_(result)


def record_without_a_gpu(monkeypatch):
    """Makes --compile record, and returns a list that grows with each replay.

    A dispatch mode cannot see into compiled code, so on a CPU none is fused.
    """
    replays, real_replay = [], recorded._Recording.replay

    def noted(recording, *labels):
        replays.append(labels)
        real_replay(recording, *labels)

    monkeypatch.setattr(recorded._Recording, "replay", noted)
    if not torch.cuda.is_available():
        monkeypatch.setattr(step, "RECORDING_DEVICES", ("cpu",))
        monkeypatch.setattr(recorded, "Recorder", CpuRecorder)
        monkeypatch.setattr(step, "compile_fusable", lambda function: function)
        monkeypatch.setattr(step, "compile_whole", lambda function: function)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    return replays
