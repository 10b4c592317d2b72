"""Where a run starts: its newest checkpoint or, once, the one that `--start-epoch` names."""

import json
import logging
from typing import Any

from ziphubert.errors import UserError, require
from ziphubert.files import write_text
from ziphubert.settings import leaves
from ziphubert.train.config import CheckpointConfig, GuardConfig, LogConfig
from ziphubert.train.experiment import Experiment, Saved

log = logging.getLogger(__name__)

# A command that differs only in these trains the same model, so it repeats a rewind.
_INCIDENTAL = {"max_steps", "num_epochs", "num_workers", "checkpoint_activations", "compile"} | {
    field.name for part in (CheckpointConfig, GuardConfig, LogConfig) for field in leaves(part)
}


class Rewind:
    """A requeued job repeats its command and must then resume, so a rewind is recorded."""

    def __init__(
        self, experiment: Experiment, config: CheckpointConfig, settings: dict[str, Any]
    ) -> None:
        self.experiment, self.record = experiment, experiment.folder / "rewind.json"
        self.name = config.start_name
        self.settings = {
            name: value
            for name, value in settings.items()
            if name not in _INCIDENTAL and not name.endswith("_dir")
        }

    def starting_point(self) -> Saved | None:
        if self._is_due():
            return self.experiment.named(self.name)
        if self.name:
            log.info("This command has gone back to %s before; it now resumes", self.name)
        newest = self.experiment.newest()
        require(
            newest or not self.experiment.has_damaged(),
            f"{self.experiment.folder} has no intact checkpoint; choose another --exp-dir",
        )
        return newest

    def commit(self, start: Saved | None) -> None:
        """Make `start` the newest checkpoint. Until this is called, nothing has been moved."""
        due = self._is_due()
        if start is not None and (due or start.foreign):
            self.experiment.set_aside_after(start)
        if start is not None and due:
            record = {"version": 1, "to": self.name, "settings": self.settings}
            write_text(self.record, json.dumps(record))
        elif not self.name:
            self.record.unlink(missing_ok=True)

    def _is_due(self) -> bool:
        if not self.name or not self.record.exists():
            return bool(self.name)
        try:
            done = json.loads(self.record.read_text())
            changed = any(self.settings.get(k, v) != v for k, v in done["settings"].items())
            return changed or done["to"] != self.name
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.record}: is damaged; delete it to go back again") from None
