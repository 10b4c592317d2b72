import pytest
import torch

from ziphubert.errors import UserError
from ziphubert.train import archive, selection
from ziphubert.train.averaging import RunningAverage
from ziphubert.train.selection import select_model
from ziphubert.train.selection_config import SelectionConfig


def write_run(
    folder,
    steps=100,
    period=2,
    extra=((25, "interval"), (50, "interval"), (60, "recovery"), (75, "interval")),
):
    """An epoch has 10 steps, and w and -v equal the step."""
    average = RunningAverage({"w": torch.zeros(1), "v": torch.zeros(3)}, period)
    for step in range(1, steps + 1):
        weights = {"w": torch.tensor([float(step)]), "v": torch.full((3,), -float(step))}
        average.update(weights, step)
        files = {f"checkpoint-{step}.pt": reason for at, reason in extra if at == step}
        files |= {} if step % 10 else {f"epoch-{step // 10}.pt": "epoch"}
        for name, reason in files.items():
            content = {"task": "finetune", "settings": {"average_period": period}, "assets": {}}
            content["progress"] = {"step": step, "epoch": step // 10 + 1, "offset": step % 10}
            content |= {"model": weights, "model_avg": average.state_dict(), "reason": reason}
            archive.save(folder / name, "checkpoint", content)
    return folder


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("exp"))


def select(path, **settings):
    selected = select_model(path, SelectionConfig(**settings))
    assert selected.model.weights["w"].dtype == torch.float32
    assert (selected.model.weights["v"] == -selected.model.weights["w"]).all()
    sources = " ".join(selected.model.sources).replace(".pt", "")
    return float(selected.model.weights["w"]), sources, selected.label


PLAIN = {"use_averaged_model": False}


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("", {}, (91, "epoch-8 epoch-10", "epoch-10-avg-2")),
        ("", PLAIN, (90, "epoch-8 epoch-9 epoch-10", "epoch-10-avg-3")),
        ("", {"epoch": 2}, (20, "epoch-2", "epoch-2-avg-1")),
        ("", {"epoch": 5, "avg": 3}, (36, "epoch-2 epoch-5", "epoch-5-avg-3")),
        ("", {"epoch": 3, "avg": 3}, (16, "epoch-3", "epoch-3-avg-3")),
        ("", {"epoch": 2, "avg": 2, **PLAIN}, (15, "epoch-1 epoch-2", "epoch-2-avg-2")),
        ("", {"avg": 1, **PLAIN}, (100, "epoch-10", "epoch-10-avg-1")),
        (
            "",
            {"iter": 75, "epoch": 1, "avg": 1},
            (63, "checkpoint-50 checkpoint-75", "iter-75-avg-1"),
        ),
        (
            "",
            {"iter": 75, "avg": 2, **PLAIN},
            (62.5, "checkpoint-50 checkpoint-75", "iter-75-avg-2"),
        ),
        ("epoch-10.pt", {}, (100, "epoch-10", "epoch-10")),
        ("epoch-5.pt", {"avg": 3}, (36, "epoch-2 epoch-5", "epoch-5-avg-3")),
    ],
)
def test_the_chosen_span_is_averaged_and_recorded(exp, file, settings, expected, monkeypatch):
    assert select(exp / file, **settings) == expected
    monkeypatch.setattr(selection, "VALUES_AT_ONCE", 4)
    assert select(exp / file, **settings) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"epoch": 11},
        {"iter": 74},
        {"avg": 11},
        {"avg": 11, **PLAIN},
        {"iter": 75, "avg": 3},
        {"iter": 50, "avg": 3, **PLAIN},
    ],
)
def test_more_checkpoints_than_exist_are_refused_with_a_list(exp, settings):
    listing = "has checkpoint-N.pt for N = 25, 50, 60, 75 and epoch-N.pt for N = 1 to 10"
    with pytest.raises(UserError, match=listing):
        select(exp, **settings)


def test_a_span_without_a_snapshot_is_refused_but_never_the_default(tmp_path):
    write_run(tmp_path, period=200)
    with pytest.raises(UserError, match=r"no snapshot lies between steps 80 and 100.*1 to 10"):
        select(tmp_path, avg=2)
    assert select(tmp_path)[:2] == (90, "epoch-8 epoch-9 epoch-10")


def test_a_deleted_epoch_never_shortens_a_span(tmp_path):
    (write_run(tmp_path) / "epoch-8.pt").unlink()
    assert select(tmp_path, avg=3)[0] == 86
    for settings in ({"avg": 2}, {"avg": 4, **PLAIN}):
        with pytest.raises(UserError, match="N = 1 to 7, 9 to 10"):
            select(tmp_path, **settings)


def test_a_run_that_stopped_within_an_epoch_counts_back_through_epochs(tmp_path):
    write_run(tmp_path, steps=96, extra=[(96, "final")])
    assert (
        select(tmp_path)
        == select(tmp_path, avg=2)
        == (89, "epoch-8 checkpoint-96", "iter-96-avg-2")
    )


def test_a_damaged_checkpoint_is_passed_over_unless_it_is_named(tmp_path):
    newest = write_run(tmp_path) / "epoch-10.pt"
    newest.write_bytes(newest.read_bytes()[:-200])
    assert select(tmp_path)[1].endswith("epoch-9")
    with pytest.raises(UserError, match="truncated or damaged"):
        select(tmp_path, epoch=10)


@pytest.mark.parametrize(
    ("file", "settings", "key", "refused"),
    [
        ("epoch-5.pt", {}, "model", True),
        ("epoch-5.pt", {}, "model_avg", False),
        ("epoch-5.pt", {"avg": 2}, "model_avg", True),
        ("", {"epoch": 7, "avg": 2}, "model_avg", True),
        ("", {"epoch": 6, "avg": 2, **PLAIN}, "model", True),
    ],
)
def test_a_flipped_bit_is_found_in_the_weights_that_are_used(
    tmp_path, file, settings, key, refused
):
    path = write_run(tmp_path, steps=70) / "epoch-5.pt"
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)[key]["v"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    if refused:
        with pytest.raises(UserError, match=r"epoch-5\.pt: truncated or damaged"):
            select(tmp_path / file, **settings)
    else:
        assert select(tmp_path / file, **settings)[0] == 50


def test_a_flipped_bit_is_found_in_the_settings(tmp_path):
    path = write_run(tmp_path, steps=10) / "epoch-1.pt"
    path.write_bytes(path.read_bytes().replace(b"average_period", b"average_perioe"))
    with pytest.raises(UserError, match="truncated or damaged"):
        select(path)


def test_a_file_takes_no_epoch(exp):
    with pytest.raises(UserError, match="need an experiment folder"):
        select(exp / "epoch-3.pt", epoch=2)


def test_an_untrained_checkpoint_is_refused(recogniser):
    with pytest.raises(UserError, match="before the first step"):
        select_model(recogniser / "checkpoint-0.pt", SelectionConfig(avg=1))
