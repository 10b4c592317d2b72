"""Starting real training runs of a very small model, and reading what they leave."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from ziphubert.cli.main import main

ROOT = Path(__file__).parent.parent
FAULTY = ROOT / "tests" / "faulty.py"
MICRO = [
    *["--preset", "tiny", "--conv-feature-layers", "[(8,10,5)] + [(8,3,2)] * 4 + [(16,2,2)] * 2"],
    *["--num-encoder-layers", "1", "--downsampling-factor", "1,2", "--encoder-dim", "16,24"],
    *["--encoder-unmasked-dim", "16", "--feedforward-dim", "24", "--num-heads", "2"],
    *["--max-duration", "4", "--num-workers", "0", "--tensorboard", "0", "--log-interval", "1"],
    *["--average-period", "2"],
]
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def arguments(corpus, exp, *flags):
    return [str(part) for part in (*MICRO, "--manifest-dir", corpus, "--exp-dir", exp, *flags)]


def pretrain(corpus, exp, *flags):
    """In this process."""
    main(["pretrain", *arguments(corpus, exp, *flags)])
    return exp


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options, port=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, "--master-addr=127.0.0.1", f"--master-port={port or free_port()}", *options]


@contextmanager
def started(launcher, flags, exp, fault=None, script=FAULTY):
    """A process in a group of its own, with its output in `process.output`."""
    exp.parent.mkdir(parents=True, exist_ok=True)
    output = exp.parent / f"{exp.name}-{time.monotonic_ns()}.out"
    env = os.environ | ENV | {"FAULT": json.dumps(fault or {}), "JOURNAL": f"{exp}.journal"}
    command = [*launcher, str(script), *flags]
    with (
        output.open("w") as stream,
        subprocess.Popen(
            command, stdout=stream, stderr=stream, env=env, process_group=0
        ) as process,
    ):
        process.output = output
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def start(corpus, exp, *flags, ranks=1, fault=None):
    launcher = torchrun(ranks) if ranks > 1 else [sys.executable]
    return started(launcher, arguments(corpus, exp, *flags), exp, fault)


def finish(process, *, succeeds=True):
    status, output = process.wait(timeout=240), process.output.read_text()
    assert (status == 0) == succeeds, output
    return output


def run(corpus, exp, *flags, ranks=1, fault=None, succeeds=True):
    with start(corpus, exp, *flags, ranks=ranks, fault=fault) as process:
        return finish(process, succeeds=succeeds)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def journal(exp):
    """What `faulty.py` noted of every step on every rank."""
    path = Path(f"{exp}.journal")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def metrics(exp, split="train"):
    records = map(json.loads, (exp / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["split"] == split]


def logs(exp):
    return "".join(path.read_text() for path in sorted((exp / "log").iterdir()))


def load(path):
    return torch.load(path, weights_only=True)


def assert_same_training(one, other):
    """Two checkpoint files, bit for bit."""
    one, other = load(one), load(other)
    for key in ("model", "model_avg", "optimizer", "loss_scale"):
        torch.testing.assert_close(one[key], other[key], rtol=0, atol=0)
    assert one["regularisers"] == other["regularisers"]
    assert one["progress"] | {"elapsed": 0} == other["progress"] | {"elapsed": 0}


def assert_close_training(one, other):
    """Two runs, but for rounding.

    Not their weights: the keys' bias has no true gradient, so the optimiser amplifies its rounding.
    """
    for name in ("loss", "grad_norm"):
        got, expected = ([record[name] for record in metrics(run)] for run in (one, other))
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=0)


def assert_ranks_agree(exp, ranks):
    """Every rank took every step, and had the same weights after it."""
    entries = journal(exp)
    histories = [
        [(entry["step"], entry["weights"]) for entry in entries if entry["rank"] == rank]
        for rank in range(ranks)
    ]
    assert histories[0]
    assert all(history == histories[0] for history in histories)
