"""What only shows over many kills, batches or requeues."""

import itertools
import os
import shlex
import signal
import subprocess
import sys
from contextlib import closing
from multiprocessing import active_children
from pathlib import Path

import torch
from benchmarks import chaos

import runs
from ziphubert.cli.arguments import parse
from ziphubert.train.config import PretrainConfig
from ziphubert.train.loader import Loader
from ziphubert.train.pretraining import Pretraining
from ziphubert.train.ranks import Ranks


def test_a_short_round_of_chaos(corpus, tmp_path, capsys):
    chaos.run(
        chaos.Settings(corpus, tmp_path / "chaos", kills=3, seed=24, flags=shlex.join(runs.MICRO))
    )
    assert "After 3 kills" in capsys.readouterr().out  # it raises unless the two runs are equal
    assert "Stopped by SIGTERM" in runs.logs(tmp_path / "chaos" / "broken")


def resident_kilobytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])


def test_memory_levels_off_over_thousands_of_batches(corpus, exp):
    flags = runs.arguments(corpus, exp, "--max-duration", 1)
    task = Pretraining(parse(PretrainConfig, flags, prog="test", description=None))
    others, sizes = set(active_children()), []
    with closing(
        Loader(Ranks(torch.device("cpu")), 0, workers=2).training(task.train, 1, 0, 1)
    ) as batches:
        for count in (500, 2000):
            assert sum(1 for _ in itertools.islice(batches, count)) == count
            pids = [os.getpid(), *sorted(child.pid for child in set(active_children()) - others)]
            sizes.append([resident_kilobytes(pid) for pid in pids])
    assert len(sizes[0]) == 3
    assert all(after - before < 10_000 for before, after in zip(*sizes, strict=True))


def test_the_slurm_script_stops_the_run_before_its_limit_and_requeues(corpus, tmp_path, exp):
    """SLURM's commands are stand-ins; the script, torchrun and the run are real."""
    tools = tmp_path / "bin"
    tools.mkdir()
    for name, body in {
        "srun": f'echo $$ >{tmp_path}/task; exec "${{@:2}}"',
        "scancel": f'kill -"${{1#--signal=}}" "$(cat {tmp_path}/task)"',
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" >{tmp_path}/asked',
    }.items():
        (tools / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tools / name).chmod(0o755)
    env = (
        os.environ
        | runs.ENV
        | {
            "PATH": f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NUM_NODES": "1",
            "SLURM_JOB_NODELIST": "here",
            "NPROC": "1",
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PORT": str(runs.free_port()),
        }
    )
    script = ["bash", runs.ROOT / "egs" / "slurm.sh", "pretrain", *runs.arguments(corpus, exp)]
    with subprocess.Popen([*script, "--num-epochs", "1000"], env=env) as job:
        try:
            runs.wait_until(lambda: (exp / "metrics.jsonl").exists() or job.poll() is not None)
        finally:
            job.send_signal(signal.SIGUSR1)
    assert "Stopped by SIGTERM" in runs.logs(exp)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"

    (tmp_path / "asked").unlink()
    subprocess.run(
        [*script, "--max-steps", str(runs.metrics(exp)[-1]["step"] + 2)], env=env, check=True
    )
    assert "Resuming from" in runs.logs(exp)
    assert not (tmp_path / "asked").exists()
