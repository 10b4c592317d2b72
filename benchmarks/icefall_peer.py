"""Runs the k2SSL model of an existing icefall checkout through the steps of our `Workload`."""

import argparse
import importlib
import importlib.util
import sys
import types
import warnings
from functools import partial
from pathlib import Path

import torch

from ziphubert.data.audio import SAMPLE_RATE
from ziphubert.model.primitives import SWOOSH_L, SWOOSH_R
from ziphubert.settings import as_text, flatten
from ziphubert.train.bench import BATCH_COUNT, CLASSES
from ziphubert.train.config import BenchConfig
from ziphubert.train.precision import autocast, choose_dtype
from ziphubert.train.ranks import local_device

RECIPE = Path("egs/librispeech/SSL/zipformer")

# Settings that icefall's model reads and ours does not have, at icefall's defaults.
OTHER_SETTINGS = {
    "sample_rate": SAMPLE_RATE,
    "label_rate": 50,
    "num_classes": [CLASSES],
    "dropout_features": 0.0,
    "skip_masked": False,
    "skip_nomask": False,
    "untie_final_proj": False,
    "mask_selection": "static",
    "mask_other": 0,
    "mask_min_space": 1,
    "no_mask_overlap": False,
    "mask_channel_selection": "static",
    "mask_channel_other": 0,
    "mask_channel_min_space": 1,
    "no_mask_channel_overlap": False,
}


def _provide_imports(checkout: Path) -> None:
    """The model needs one helper from icefall's package, and Swoosh from k2 if that is absent."""
    sys.path.insert(0, str(checkout / RECIPE))
    helpers = types.ModuleType("icefall.utils")
    vars(helpers)["torch_autocast"] = partial(torch.autocast, local_device().type)
    sys.modules |= {"icefall": types.ModuleType("icefall"), "icefall.utils": helpers}
    if "lhotse" not in sys.modules:  # the optimiser's file imports it for a self-test
        seeding = sys.modules.setdefault("lhotse.utils", types.ModuleType("lhotse.utils"))
        vars(seeding)["fix_random_seed"] = torch.manual_seed
        sys.modules["lhotse"] = types.ModuleType("lhotse")
    if "k2" not in sys.modules and importlib.util.find_spec("k2") is None:
        kernels = vars(sys.modules.setdefault("k2", types.ModuleType("k2")))
        for name, swoosh in {"swoosh_l": SWOOSH_L, "swoosh_r": SWOOSH_R}.items():
            kernels[name] = kernels[f"{name}_forward"] = swoosh.value
            kernels[f"{name}_forward_and_deriv"] = swoosh.value_and_derivative


class IcefallWorkload:
    def __init__(self, config: BenchConfig, checkout: Path) -> None:
        warnings.simplefilter("ignore", FutureWarning)
        _provide_imports(checkout)
        self.config, self.device = config, local_device()
        self.dtype = choose_dtype(config.precision, self.device)
        settings = {
            name: as_text(value) if isinstance(value, list) and name != "loss_weights" else value
            for name, value in flatten(config).items()
        }
        torch.manual_seed(0)
        model = importlib.import_module("hubert_ce").HubertModel
        self.model = model(argparse.Namespace(**settings | OTHER_SETTINGS)).to(self.device)
        for module in self.model.modules():
            if hasattr(module, "batch_count"):
                module.batch_count = BATCH_COUNT
        self.parameters = list(self.model.parameters())
        optimizer = importlib.import_module("optim").ScaledAdam
        self.optimizer = optimizer(self.model.named_parameters(), lr=1e-4, clipping_scale=2.0)
        self.next_batch()

    def next_batch(self) -> None:
        rows, samples = self.config.rows, int(self.config.seconds * SAMPLE_RATE)
        self.wave = 0.1 * torch.randn(rows, samples)
        self.labels = torch.randint(CLASSES, (rows, self.config.model.front_end.frames(samples)))

    def forward_backward(self) -> None:
        wave, labels = self.wave.to(self.device), self.labels.to(self.device)
        with autocast(self.device, self.dtype):
            loss, _, _ = self.model(wave, [labels], torch.zeros_like(wave, dtype=torch.bool))
        loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def adapt(self) -> None:
        """icefall's Whiten sites adapt within the backward pass."""
