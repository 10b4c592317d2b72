"""Several ranks, signals, kills and full disks, with real processes."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import runs
import synthetic
from runs import assert_ranks_agree, assert_same_training, finish, journal, logs, metrics, pretrain
from ziphubert.data.index import open_split


@pytest.mark.parametrize("precision", [(), ("--use-fp16", "1")], ids=["float32", "float16"])
def test_the_tiny_preset_learns_on_two_ranks_and_continues(tmp_path, exp, precision):
    corpus = synthetic.make_corpus(tmp_path, count=100, seconds=(0.6, 0.6))
    flags = [
        *["--preset", "tiny", "--accum-grad", "4", "--inf-check", "1", *precision],
        *["--manifest-dir", str(corpus), "--exp-dir", str(exp), "--max-duration", "0.6"],
        *["--log-interval", "1", "--num-workers", "0", "--tensorboard", "0"],
    ]
    with runs.started(runs.torchrun(2), [*flags, "--num-epochs", "2"], exp) as process:
        finish(process)
    records = metrics(exp)
    assert records[-1]["step"] - records[-1]["skipped_steps"] >= 20
    losses = [record["loss"] for record in records]
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    assert_ranks_agree(exp, 2)

    more = [*flags, "--start-epoch", "3", "--max-steps", str(len(records) + 1)]
    with runs.started(runs.torchrun(2), more, exp, script=runs.ROOT / "pretrain.py") as process:
        assert "(0/2) Epoch 3, batch 0, loss[" in finish(process)
    assert [record["step"] for record in metrics(exp)] == list(range(1, len(records) + 2))


TWO_RANKS = ("--max-steps", 12, "--num-workers", 2, "--save-every-n", 3)


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    exp = tmp_path_factory.mktemp("unbroken") / "exp"
    runs.run(corpus, exp, *TWO_RANKS, ranks=2)
    return exp


def test_a_signal_to_one_rank_stops_both_and_the_run_resumes_exactly(corpus, exp, unbroken):
    fault = {"kind": "SIGTERM", "rank": 1, "steps": [4, 4]}
    output = runs.run(corpus, exp, *TWO_RANKS, ranks=2, fault=fault, succeeds=False)
    assert "Stopped by SIGTERM after step 4" in output
    runs.run(corpus, exp, *TWO_RANKS, ranks=2)
    assert_same_training(unbroken / "checkpoint-12.pt", exp / "checkpoint-12.pt")
    assert_ranks_agree(exp, 2)
    order = lambda run: sorted((e["step"], e["rank"], e["lr"], e["cuts"]) for e in journal(run))  # noqa: E731
    assert order(exp) == order(unbroken)


def test_torchrun_restarts_a_run_whose_rank_was_killed(corpus, exp, unbroken):
    launcher, flags = runs.torchrun(2, "--max-restarts=1"), runs.arguments(corpus, exp, *TWO_RANKS)
    with runs.started(
        launcher, flags, exp, {"kind": "SIGKILL", "rank": 1, "steps": [5, 5]}
    ) as process:
        assert f"Resuming from {exp / 'checkpoint-3.pt'}" in finish(process)
    assert_same_training(unbroken / "checkpoint-12.pt", exp / "checkpoint-12.pt")


def test_two_nodes_match_one_node_of_two_processes(corpus, exp, unbroken):
    port, flags = runs.free_port(), runs.arguments(corpus, exp, *TWO_RANKS)
    with ExitStack() as stack:
        launchers = [runs.torchrun(1, "--nnodes=2", f"--node-rank={n}", port=port) for n in (0, 1)]
        for node in [stack.enter_context(runs.started(one, flags, exp)) for one in launchers]:
            finish(node)
    assert [r["loss"] for r in metrics(exp)] == [r["loss"] for r in metrics(unbroken)]
    assert_same_training(unbroken / "checkpoint-12.pt", exp / "checkpoint-12.pt")


def test_two_ranks_train_like_one_that_accumulates(corpus, exp, unbroken):
    pretrain(corpus, exp, "--accum-grad", 2, "--max-steps", 2)
    for alone, together in zip(metrics(exp), metrics(unbroken), strict=False):
        for key in ("audio_seconds", "batch_count", "count_u_0"):
            assert alone[key] == together[key]
    for key in ("loss", "grad_norm"):
        assert metrics(exp)[0][key] == pytest.approx(metrics(unbroken)[0][key], rel=1e-5)


@pytest.mark.parametrize("kind", ["nan_loss", "inf_gradient"])
def test_uneven_data_and_a_bad_step_on_rank_1(tmp_path, exp, kind):
    corpus = synthetic.make_corpus(tmp_path, count=6, seconds=(1.0, 1.0))
    assert len(open_split(corpus, "train")) == 5  # micro-batches; a step takes 4, dev has 1
    flags = ("--max-duration", 1, "--accum-grad", 2, "--num-epochs", 2)
    runs.run(corpus, exp, *flags, ranks=2)
    assert [(r["step"], r["epoch"]) for r in metrics(exp)] == [(1, 1), (2, 2)]

    fault = {"kind": kind, "rank": 1, "steps": [1, 1]}
    output = runs.run(
        corpus, exp, *flags, "--accum-grad", 1, "--num-epochs", 3, ranks=2, fault=fault
    )
    assert_ranks_agree(exp, 2)
    own = [entry for entry in journal(exp) if entry["rank"] == 1]
    assert own[1]["weights"] == own[2]["weights"] != own[3]["weights"]
    assert f"is not finite on rank 1, with cuts {own[2]['cuts'][0][0]}" in output
    assert [path.name for path in (exp / "dumps").iterdir()] == ["step-3-rank-1.pt"]


def test_two_ranks_roll_back_and_give_up_together(corpus, exp):
    fault = {"kind": "nan_loss", "rank": 1, "steps": [3, 1000]}
    flags = ("--max-bad-steps", 2, "--max-rollbacks", 1)
    output = runs.run(corpus, exp, *flags, ranks=2, fault=fault, succeeds=False)
    assert "on rank 1 the first non-finite value was in the output of layer_norm" in output
    assert_ranks_agree(exp, 2)


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rsplit(")")[1].split()[0] != "Z"


def family(exp):
    """The ranks of a run that is training, and their loader workers."""
    ranks = {entry["pid"] for entry in journal(exp)}
    children = [Path(f"/proc/{pid}/task/{pid}/children").read_text().split() for pid in ranks]
    return [*ranks, *(int(pid) for pids in children for pid in pids)]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("blocked_loader", "(1/2) Stalled for 5 s while waiting for audio from the loader"),
        ("raise", "ZeroDivisionError: an injected fault"),
    ],
)
def test_a_rank_that_stalls_or_raises_ends_all(corpus, exp, kind, cause):
    flags, fault = (
        ("--stall-timeout", 5, "--num-workers", 1),
        {"kind": kind, "rank": 1, "steps": [4, 4]},
    )
    assert cause in runs.run(corpus, exp, *flags, ranks=2, fault=fault, succeeds=False)
    assert not any(alive(entry["pid"]) for entry in journal(exp))


def test_sigterm_to_torchrun_saves_the_step_that_all_ranks_reached(corpus, exp):
    with runs.start(corpus, exp, "--num-epochs", 1000, "--num-workers", 1, ranks=2) as process:
        runs.wait_until(lambda: len(journal(exp)) > 4)
        process.terminate()
        output = finish(process, succeeds=False)
    assert_ranks_agree(exp, 2)
    step = journal(exp)[-1]["step"]
    assert f"Stopped by SIGTERM after step {step}" in output
    assert max(runs.load(path)["progress"]["step"] for path in exp.glob("*.pt")) == step


def test_ranks_and_workers_exit_when_the_launcher_is_killed(corpus, exp):
    with runs.start(corpus, exp, "--num-epochs", 1000, "--num-workers", 1, ranks=2) as process:
        runs.wait_until(lambda: len(journal(exp)) > 4)
        members = family(exp)
        assert len(members) == 4
        process.kill()
        runs.wait_until(lambda: not any(map(alive, members)), seconds=20)


def test_a_busy_folder_is_refused_and_ctrl_c_saves(corpus, tmp_path, exp):
    with runs.start(corpus, exp, "--num-epochs", 1000, "--num-workers", 2) as process:
        runs.wait_until(lambda: journal(exp))
        with pytest.raises(SystemExit, match="is in use by another run"):
            pretrain(corpus, exp)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does: the workers get it too
        output = finish(process, succeeds=False)
    assert process.returncode == 130
    assert "Traceback" not in output
    steps = journal(exp)[-1]["step"] + 1
    pretrain(corpus, exp, "--max-steps", steps)
    assert f"step {steps - 1}, epoch" in logs(exp).split("Resuming from")[1]


def test_a_file_that_does_not_fit_gives_one_line_and_spares_earlier_ones(corpus, exp):
    before = (pretrain(corpus, exp, "--max-steps", 2) / "checkpoint-2.pt").read_bytes()
    limited = ["bash", "-c", f'ulimit -f {len(before) // 2048} && exec "$@"', "-", sys.executable]
    with runs.started(limited, runs.arguments(corpus, exp, "--max-steps", 4), exp) as process:
        output = finish(process, succeeds=False)
    assert output.endswith(f"error: cannot write {exp / 'checkpoint-4.pt'}: File too large\n")
    assert "Traceback" not in output
    assert (exp / "checkpoint-2.pt").read_bytes() == before
    assert not list(exp.glob("*checkpoint-4*"))


def test_a_kill_during_a_save_leaves_no_half_checkpoint(corpus, tmp_path, exp):
    flags = ("--save-every-n", 2, "--max-steps", 5)
    runs.run(
        corpus, exp, *flags, fault={"kind": "killed_while_saving", "steps": [4, 4]}, succeeds=False
    )
    assert [path.suffix for path in exp.glob("*checkpoint-4*")] == [".partial"]
    whole = pretrain(corpus, tmp_path / "whole", *flags)
    assert_same_training(
        whole / "checkpoint-5.pt", pretrain(corpus, exp, *flags) / "checkpoint-5.pt"
    )
    assert not list(exp.glob("*.partial"))


def test_a_worker_that_is_stuck_does_not_keep_a_finished_run_alive(corpus, exp):
    fault = {"kind": "blocked_loader", "steps": [5, 5]}
    assert "Done after 2 steps" in runs.run(
        corpus, exp, "--max-steps", 2, "--num-workers", 1, fault=fault
    )


def test_a_finished_run_succeeds_though_a_thread_of_gloo_is_still_busy(corpus, exp):
    flags, script = (
        runs.arguments(corpus, exp, "--max-steps", 1),
        runs.ROOT / "tests/late_thread.py",
    )
    with runs.started(runs.torchrun(2), flags, exp, script=script) as process:
        assert "Done after 1 steps" in finish(process)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("sys.exit()", 0), ("sys.exit(143)", 143), ("sys.exit('why')", 1), ("1 / 0", 1)],
)
def test_a_rank_keeps_its_status_its_output_and_its_exit_handlers(ending, status):
    program = (
        "import atexit, sys\n"
        "from ziphubert.cli.ending import skipping_finalisation\n"
        f"with skipping_finalisation(): atexit.register(print, 'last', end=''); {ending}"
    )
    env = os.environ | {"WORLD_SIZE": "2"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, bool(done.stderr)) == (status, "last", status == 1)
