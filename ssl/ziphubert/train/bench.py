"""Timing the training step on generated audio."""

import resource
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

from ziphubert.data.audio import SAMPLE_RATE
from ziphubert.errors import require
from ziphubert.model.hubert import PretrainModel
from ziphubert.train.config import BenchConfig
from ziphubert.train.cuda_graphs import release_memory
from ziphubert.train.precision import choose_dtype, dtype_name
from ziphubert.train.pretraining_data import masked_batch
from ziphubert.train.ranks import Ranks, local_device
from ziphubert.train.step import Stepper
from ziphubert.train.task import Batch

BATCH_COUNT = 100_000.0  # every schedule has reached its last value
CLASSES = 504


def timed(action: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - start


def saved_bytes(action: Callable[[], object], parameters: Iterable[Tensor]) -> int:
    """The memory that autograd keeps for the backward pass in `action`, parameters apart."""
    storages: dict[int, int] = {}
    tracker = ModuleTracker()

    def note(tensor: Tensor) -> Tensor:
        if not tracker.is_bw:  # a backward pass may run autograd of its own, briefly
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        action()
    own = {parameter.untyped_storage().data_ptr() for parameter in parameters}
    return sum(size for address, size in storages.items() if address not in own)


def product_flops(action: Callable[[], object]) -> int:
    aten = torch.ops.aten
    in_place: dict[Any, Any] = {aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        action()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(op, 0) for op in (aten.mm, aten.addmm, aten.addmm_, aten.bmm))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of one large matrix product."""
    size = 8192 if device.type == "cuda" else 2048 if dtype == torch.float32 else 1024
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timed(lambda: matrix @ matrix, device) for _ in range(5))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)  # what recordings use is not "allocated"
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Workload:
    """The parts of a training step, run by the code that trains."""

    def __init__(self, config: BenchConfig) -> None:
        self.config, self.device = config, local_device()
        self.samples = int(config.seconds * SAMPLE_RATE)
        self.frames = config.model.front_end.frames(self.samples)
        require(self.frames > 1, f"--seconds {config.seconds} is shorter than two frames")
        torch.manual_seed(0)
        self.rng = np.random.default_rng(0)
        self.classes = config.prediction.num_classes or CLASSES
        model = PretrainModel(config.model, replace(config.prediction, num_classes=self.classes))
        dtype = choose_dtype(config.precision, self.device)
        self.stepper = Stepper(model, Ranks(self.device), dtype)
        if config.compile:
            self.stepper.compile()
        self.parameters = list(model.parameters())
        self.next_batch()

    def next_batch(self) -> None:
        config = self.config
        wave = 0.1 * torch.randn(config.rows, self.samples)
        labels = torch.randint(self.classes, (config.rows, self.frames))
        tensors = masked_batch(wave, labels, self.rng, config.model, config.masks)
        seed = int(self.rng.integers(2**62))
        self.batch = Batch(tensors, ["noise"], config.rows * config.seconds, seed)

    def forward_backward(self, *, eager: bool = False) -> None:
        draws = self.stepper.draw(self.batch, BATCH_COUNT, 1)
        self.stepper.backward(self.batch, draws, eager=eager)
        self.whitening = draws.metrics

    def drop_recordings(self) -> None:
        """An unrecorded pass needs as much memory again."""
        self.stepper.recorded = None
        release_memory()

    def update(self) -> None:
        self.stepper.optimizer.step(1e-4)

    def adapt(self) -> None:
        regularisers = self.stepper.regularisers
        regularisers.adapt(regularisers.stack_metrics(self.whitening).tolist(), BATCH_COUNT)


@dataclass(frozen=True)
class Measurement:
    device: str
    precision: str
    parameters: int
    forward_backward_seconds: float
    update_seconds: float
    audio_seconds_per_second: float  # with an update after every micro-batch
    saved_activation_bytes: int
    peak_memory_bytes: int
    product_flops_per_second: float  # during forward and backward
    peak_flops_per_second: float


def measure(config: BenchConfig) -> Measurement:
    work = Workload(config)
    device, dtype = work.device, work.stepper.dtype
    passes, updates = [], []
    for _ in range(config.warmup + config.repeats):
        work.next_batch()
        passes.append(timed(work.forward_backward, device))
        updates.append(timed(work.update, device))
        work.adapt()
    pass_seconds, update_seconds = (
        statistics.median(x[config.warmup :]) for x in (passes, updates)
    )
    memory = peak_memory(device)
    work.drop_recordings()
    flops = product_flops(lambda: work.forward_backward(eager=True))
    threads = f"CPU, {torch.get_num_threads()} threads"
    return Measurement(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else threads,
        precision=dtype_name(dtype),
        parameters=sum(parameter.numel() for parameter in work.parameters),
        forward_backward_seconds=pass_seconds,
        update_seconds=update_seconds,
        audio_seconds_per_second=work.batch.seconds / (pass_seconds + update_seconds),
        saved_activation_bytes=saved_bytes(
            lambda: work.forward_backward(eager=True), work.parameters
        ),
        peak_memory_bytes=memory,
        product_flops_per_second=flops / pass_seconds,
        peak_flops_per_second=peak_flops(device, dtype),
    )
