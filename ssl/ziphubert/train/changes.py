"""Whether a run may continue under changed settings. A change takes effect or is refused."""

from typing import Any

from ziphubert.errors import UserError
from ziphubert.settings import as_text, flag, flatten, leaves, rules_of
from ziphubert.train.experiment import Saved
from ziphubert.train.task import Task

_NOT_CHANGES = ("exp_dir", "start_epoch", "start_batch")  # they say where to continue from
_FREE_AFTER_ICEFALL = ("seed", "average_period")  # it lets them change at any start


def describe_run(task: Task) -> dict[str, Any]:
    """The entries of a checkpoint that `check_changes` compares."""
    return {
        "task": task.name,
        "settings": flatten(task.settings),
        "identity": task.identity(),
        "cuts": task.train.fingerprint,
    }


def check_changes(task: Task, saved: Saved, before: dict[str, Any]) -> list[str]:
    """A line for each change that will take effect."""
    now = describe_run(task)
    if before["task"] != now["task"]:
        raise UserError(f"{saved.path} is of a `{before['task']}` run; choose another --exp-dir")
    free = _FREE_AFTER_ICEFALL if saved.foreign else ()
    # A run had the default of a setting that it does not record; icefall's may have had any value.
    unrecorded = {f.name: f.default for f in leaves(type(task.settings)) if not saved.foreign}
    was = now["settings"] | unrecorded | before["settings"]
    changes = [
        (
            "any" if name in free else rules_of(field).change,
            f"{flag(name)} from {as_text(old)} to {as_text(new)}",
        )
        for field in leaves(type(task.settings))
        if (name := field.name) not in _NOT_CHANGES
        and (old := was[name]) != (new := now["settings"][name])
    ]
    changes += [
        ("never", f"the {k}")
        for k, v in now["identity"].items()
        if before["identity"].get(k, v) != v
    ]
    if before.get("cuts", now["cuts"]) != now["cuts"]:  # icefall records neither
        changes.append(("epoch", "the training cuts"))

    if fixed := [text for change, text in changes if change == "never"]:
        raise UserError(
            f"cannot continue from {saved.path} and change {'; '.join(fixed)}. "
            "Restore that, or choose another --exp-dir"
        )
    if saved.offset and (reordering := [text for change, text in changes if change == "epoch"]):
        rewind = f"--start-epoch {saved.epoch}" if saved.epoch > 1 else "another --exp-dir"
        raise UserError(
            f"cannot change {'; '.join(reordering)} in the middle of epoch {saved.epoch}, as data "
            f"would be lost or repeated. Finish it first (--num-epochs {saved.epoch}), or redo it "
            f"with {rewind}"
        )
    return [text for _, text in changes]
