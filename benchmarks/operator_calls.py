"""Count and profile the operator calls of a micro-batch and of an update. It takes `bench`'s flags.

python -m benchmarks.operator_calls [--compile 1]

A call is an operator that Python or autograd asks for, views included, or a compiled kernel.
With --compile it also times the compilation, and compares the gradients with the eager ones.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch.autograd import DeviceType

from ziphubert.cli.arguments import parse
from ziphubert.cli.main import tune_allocator
from ziphubert.train import scaled_adam
from ziphubert.train.bench import Workload, timed
from ziphubert.train.config import BenchConfig

SHOWN = 20


def _is_call(event: Any) -> bool:
    is_kernel = "cpp_fused" in event.name or event.name.startswith("triton_")
    return event.device_type == DeviceType.CPU and (is_kernel or event.name.startswith("aten::"))


def _is_outermost(event: Any) -> bool:
    while event := event.cpu_parent:
        if _is_call(event):
            return False
    return True


def report(name: str, action: Callable[[], object], device: torch.device) -> None:
    with torch.profiler.profile() as profile:
        timed(action, device)
    calls = [event for event in profile.events() if _is_call(event) and _is_outermost(event)]
    microseconds = Counter[str]()
    for call in calls:
        spent = call.device_time_total if device.type == "cuda" else call.cpu_time_total
        microseconds[call.name[:70]] += spent
    print(f"\n{name}: {len(calls):,} calls, which take {microseconds.total() / 1000:.1f} ms")
    for operator, spent in microseconds.most_common(SHOWN):
        print(f"  {spent / microseconds.total():6.1%}  {operator}")


def gradient_error(work: Workload) -> float:
    """The largest of any tensor, relative to that tensor's norm."""
    optimizer, results = work.stepper.optimizer, []
    for eager in (True, False):
        optimizer.zero_grad()
        work.forward_backward(eager=eager)
        results.append(optimizer.unpack(optimizer.grads.clone()))
    expected, got = results
    return max(float((got[k] - v).norm() / v.norm().clamp(min=1e-30)) for k, v in expected.items())


def main() -> None:
    tune_allocator()
    config = parse(BenchConfig, sys.argv[1:], prog="operator_calls", description=__doc__)
    torch._inductor.config.cpp.enable_kernel_profile = True
    scaled_adam.CPU_BLOCK = 2**31  # a single block, as on a GPU
    work = Workload(config)
    first = timed(work.forward_backward, work.device) + timed(work.update, work.device)
    print(f"The first step takes {first:.0f} s")
    if config.compile:
        print(f"Graphs: {torch._dynamo.utils.counters['stats']['unique_graphs']}")
        print(f"The gradients differ from the eager ones by at most {gradient_error(work):.1e}")
    report("A micro-batch", work.forward_backward, work.device)
    report("The update", work.update, work.device)


if __name__ == "__main__":
    main()
