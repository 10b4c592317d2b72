"""`pretrain.py` with a journal of its steps and, on request, a fault.

A fault is {"kind": ..., "rank": ..., "steps": [first, last]}. Its steps are counted as this process
takes them, so that one that was rolled back does not strike again. With "recorded" in it,
--compile records as it does on a GPU.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from recording import record_without_a_gpu
from ziphubert.cli.main import main
from ziphubert.train.pretraining_data import CroppedSource
from ziphubert.train.step import Stepper


def inject(setattr, fault, journal=None):
    """`setattr` is the built-in, or monkeypatch's."""
    real_step, real_load = Stepper.step, CroppedSource.load
    first, last = fault.get("steps", (0, 0))
    here = int(os.environ.get("RANK", 0)) == fault.get("rank", 0)
    kind = fault.get("kind") if here else None
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        kind = None
    taken = loaded = 0

    def spoil(module, _, output):
        if not first <= taken <= last or not output.requires_grad:
            return None
        if kind == "inf_gradient":
            output.register_hook(lambda gradient: gradient * torch.inf)
        return output * torch.nan if kind == "nan_loss" else None

    def step(self, input, *args):
        nonlocal taken
        taken += 1
        if taken == 1:
            self.model.layer_norm.register_forward_hook(spoil)
        if taken == first and kind == "raise":
            raise ZeroDivisionError("an injected fault")
        if taken == first and kind in ("SIGKILL", "SIGTERM"):
            os.kill(os.getpid(), getattr(signal, kind))
        if taken == first and kind == "killed_while_saving":
            setattr(os, "fsync", fsync)
        status = real_step(self, input, *args)
        if taken == first and kind == "nan_weights":
            self.model.mask_emb.data[0] = torch.nan
        entry = {
            "pid": os.getpid(),
            "rank": self.ranks.rank,
            "step": input.step,
            "epoch": input.epoch,
            "lr": input.lr,
            "batch_count": input.batch_count,
            "cuts": [batch.cut_ids for batch in input.batches],
            "recordings": self.recorded and len(self.recorded.recordings),
            "weights": hashlib.sha256(self.optimizer.weights.cpu().numpy()).hexdigest(),
        }
        if journal:
            with Path(journal).open("a") as stream:
                stream.write(json.dumps(entry) + "\n")
        return status

    def load(self, *args):
        nonlocal loaded
        loaded += 1
        if kind == "blocked_loader" and loaded == first:
            time.sleep(3600)
        return real_load(self, *args)

    def fsync(descriptor):
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(Stepper, "step", step)
    setattr(CroppedSource, "load", load)


if __name__ == "__main__":
    fault = json.loads(os.environ["FAULT"])
    if fault.get("recorded"):
        record_without_a_gpu(pytest.MonkeyPatch())
    inject(setattr, fault, os.environ["JOURNAL"])
    main(["pretrain", *sys.argv[1:]])
