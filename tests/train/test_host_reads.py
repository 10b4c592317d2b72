"""A step must never wait for a GPU. Here a CPU takes the GPU's paths, and every read is counted."""

import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recording import record_without_a_gpu
from runs import pretrain
from ziphubert.train import loop
from ziphubert.train.host_copy import HostCopy

aten = torch.ops.aten
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
STEPS, ACCUMULATED = 6, 2


class Reads(TorchDispatchMode):
    """Counts whatever would wait on a GPU, under the function of ours that asked for it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def note(self):
        frame, ours = sys._getframe(), []
        while frame:
            if "ziphubert" in Path(frame.f_code.co_filename).parts[-3:-1]:
                ours.append(frame.f_code.co_qualname)
            frame = frame.f_back
        if "Loader._load" not in ours:  # the loader's tensors are the host's
            self.counts[ours[0].split(".<")[0]] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (aten.index, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:  # `torch.tensor` copies to the device, which waits unless the memory is pinned
            waits = WAITING & set(op.tags) or op.overloadpacket is aten.lift_fresh
        if waits:
            self.note()
        return op(*args, **(kwargs or {}))

    def watch(self, patch, owner, name, when):
        real = getattr(owner, name)

        def watched(*args, **kwargs):
            if when(*args, **kwargs):
                self.note()
            return real(*args, **kwargs)

        patch.setattr(owner, name, watched)


@pytest.fixture
def reads(monkeypatch):
    reads, arrived, real_step, real_wait = Reads(), [], loop.Loop._step, HostCopy.wait

    def blocking_copy(_, *args, non_blocking=False, **__):
        return not non_blocking and any(isinstance(arg, str | torch.device) for arg in args)

    def wait(copy):
        reads.note()
        copies = [tensor.clone() for tensor in real_wait(copy)]
        arrived.extend(copies)
        return copies

    def not_arrived(tensor):
        memory = tensor.untyped_storage().data_ptr()
        return all(memory != copy.untyped_storage().data_ptr() for copy in arrived)

    def step(*args):
        with ExitStack() as stack:
            patch = stack.enter_context(monkeypatch.context())
            patch.setattr(torch.Tensor, "is_cpu", False)
            for name in ("tolist", "numpy", "cpu"):
                reads.watch(patch, torch.Tensor, name, not_arrived)
            reads.watch(patch, torch.Tensor, "to", blocking_copy)
            patch.setattr(HostCopy, "wait", wait)
            stack.enter_context(reads)
            real_step(*args)

    monkeypatch.setattr(loop.Loop, "_step", step)
    monkeypatch.setitem(loop.STATUS_LAG, "cpu", 1)
    return reads.counts


@pytest.mark.parametrize("precision", ["--use-fp16", "--use-bf16"])
def test_the_host_reads_one_status_a_step_late_and_nothing_else(corpus, exp, reads, precision):
    pretrain(corpus, exp, "--max-steps", STEPS, "--accum-grad", ACCUMULATED, precision, 1)
    micro_batches = STEPS * ACCUMULATED
    assert reads == {
        "PendingStatus.read": STEPS - 1,
        "RunningAverage._add_snapshot": STEPS // 2 - 1,  # every second step, and a step late too
        # These three make or read tensors of the host's own.
        "Regularisers.draw": micro_batches,
        "SeededDropout.__init__": micro_batches,
        "to_device": micro_batches,
    }


def test_a_recorded_step_reads_no_more(corpus, exp, reads, monkeypatch):
    replays = record_without_a_gpu(monkeypatch)
    pretrain(corpus, exp, "--max-steps", STEPS, "--compile", 1)
    assert len(replays) >= 2 * STEPS
    host_tensors = {"Regularisers.draw", "SeededDropout.__init__", "to_device"}
    assert reads.keys() - host_tensors == {"PendingStatus.read", "RunningAverage._add_snapshot"}


def test_the_count_sees_the_reads_of_inf_check(corpus, exp, reads):
    pretrain(corpus, exp, "--max-steps", 1, "--inf-check", 1)
    assert reads["InfCheck.__call__"] > 100
