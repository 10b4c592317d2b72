"""The pretraining task: an encoder learns to predict the labels of masked frames."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ziphubert.data.index import open_split
from ziphubert.model.hubert import PretrainModel
from ziphubert.train.config import PretrainConfig
from ziphubert.train.inherit import run_so_far
from ziphubert.train.models import StoredModel, open_model
from ziphubert.train.pretraining_data import CroppedSource, labels_for
from ziphubert.train.task import Source, Sums

log = logging.getLogger(__name__)


class Pretraining:
    name = "pretrain"

    def __init__(self, config: PretrainConfig) -> None:
        train, dev = (
            open_split(config.manifest_dir, split, full_libri=config.full_libri)
            for split in ("train", "dev")
        )
        self.labels, dev_labels = labels_for(config, train, dev)
        classes = config.prediction.num_classes or self.labels.num_clusters
        prediction = replace(config.prediction, num_classes=classes)
        self.settings = replace(config, prediction=prediction, label_rate=self.labels.rate)
        self.train: Source = CroppedSource(train, self.labels, config)
        self.dev: Source = CroppedSource(dev, dev_labels, config, training=False)

    def build_model(self) -> PretrainModel:
        config = self.settings
        model = PretrainModel(config.model, config.prediction)
        if config.pretrained_dir and not run_so_far(config.training.exp_dir, self.name):
            stored = open_model(config.pretrained_dir)
            head = {k: v for k, v in model.state_dict().items() if k.startswith("final_proj.")}
            codebook = stored.assets.get("codebook", {}) if stored.task == self.name else {}
            if kept := codebook.get("id") == self.labels.codebook_id:
                self._copy_head(stored, head)
            model.load_state_dict(stored.encoder_weights() | head)
            log.info(
                "Starting from %s, with %s",
                " ".join([config.pretrained_dir, *stored.sources]),
                "its prediction head" if kept else "a new prediction head for the new codebook",
            )
        return model

    def _copy_head(self, stored: StoredModel, head: dict[str, Tensor]) -> None:
        """Every cluster keeps its logit, whatever --num-classes and --logit-temp are now."""
        scale = self.settings.prediction.logit_temp / stored.settings["logit_temp"]
        for name, values in head.items():
            shared = min(len(values), len(stored.weights[name]))
            values[:shared] = stored.weights[name][:shared] * scale

    def assets(self) -> dict[str, Any]:
        codebook = {
            name: torch.tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in self.labels.codebook.items()
        }
        return {"codebook": codebook}

    def identity(self) -> dict[str, str]:
        return {"codebook of the labels": self.labels.codebook_id}

    def reports(self) -> dict[str, str]:
        return {}

    def summarise(self, sums: Sums) -> dict[str, float]:
        masked = max(float(sums["count_m_0"]), 1.0)
        return {
            "accuracy": float(sums["correct_m_0"]) / masked,
            "baseline_accuracy": float(sums["labels"].max()) / masked,
            "clusters_predicted": float(np.count_nonzero(sums["guesses"] >= 0.5)),
            "top_prediction_share": float(sums["guesses"].max()) / masked,
        }
