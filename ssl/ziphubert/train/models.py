"""Opening a trained model, given as an experiment, a checkpoint, an export or a repository."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ziphubert.asr.tokens import Tokens
from ziphubert.errors import UserError, require
from ziphubert.interop import folder, hub
from ziphubert.interop.icefall_export import CHECKPOINT as ICEFALL_CHECKPOINT
from ziphubert.interop.icefall_import import AbsentTokens
from ziphubert.model.config import EncoderConfig, PredictionConfig
from ziphubert.model.heads import Recogniser
from ziphubert.model.hubert import PretrainModel
from ziphubert.settings import build, flatten
from ziphubert.train import archive
from ziphubert.train.checksums import verify_weights
from ziphubert.train.experiment import Experiment
from ziphubert.train.finetuning_config import RecogniserConfig
from ziphubert.train.finetuning_loss import TrainableRecogniser


@dataclass(frozen=True)
class StoredModel:
    task: str  # the command that trained it
    settings: dict[str, Any]  # flat; `settings.build` makes any section of them
    weights: dict[str, Tensor]
    assets: dict[str, Any]  # such as the codebook
    sources: tuple[str, ...] = ()  # names of the files that the weights came from
    graphs: Path | None = None  # an ONNX folder, which holds these in place of `weights`
    origin: dict[str, Any] | None = None  # of an export: the checkpoints that went into it

    @classmethod
    def of(cls, content: dict[str, Any], *sources: str) -> "StoredModel":
        """From the content of a checkpoint or a dump."""
        return cls(
            content["task"], content["settings"], content["model"], content["assets"], sources
        )

    def network_settings(self) -> dict[str, Any]:
        """Those that `build` reads, checked. Unlike a run's, they have no paths."""
        kinds = (
            (RecogniserConfig,) if self.task == "finetune" else (EncoderConfig, PredictionConfig)
        )
        return {k: v for kind in kinds for k, v in flatten(build(kind, self.settings)).items()}

    def require_weights(self) -> None:
        require(
            self.graphs is None,
            f"{self.graphs}: holds ONNX graphs, which can only be run; this needs the model that "
            "they were exported from",
        )

    def encoder_weights(self) -> dict[str, Tensor]:
        """The state of its `SpeechEncoder`."""
        self.require_weights()
        if self.task != "finetune":
            return {k: v for k, v in self.weights.items() if not k.startswith("final_proj.")}
        own = (name for name in self.weights if name.startswith("encoder."))
        return {name.removeprefix("encoder."): self.weights[name] for name in own}

    def build(self) -> nn.Module:
        """A `Recogniser` if it was fine-tuned, and else a `PretrainModel`."""
        self.require_weights()
        misfit = f"{', '.join(self.sources) or 'the model'}: the weights do not fit the settings"
        allowance = 2 * sum(weight.numel() for weight in self.weights.values()) + 2**20
        too_large = f"{misfit}, which describe a far larger network"
        with torch.random.fork_rng(devices=[]), _Uninitialised(allowance, too_large):
            model = self._untrained()
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:  # its second line is the first tensor that does not fit
            cause = " ".join(str(error).splitlines()[1:2]).strip()[:200]
            raise UserError(f"{misfit}: {cause}") from None
        return model

    def _untrained(self) -> nn.Module:
        settings = self.settings
        if self.task == "finetune":
            require("tokens" in self.assets, f"{', '.join(self.sources)}: holds no vocabulary")
            config, tokens = build(RecogniserConfig, settings), self.assets["tokens"]
            if isinstance(tokens, AbsentTokens):
                return Recogniser(config.encoder, config.heads, tokens.size)
            return TrainableRecogniser(config, Tokens.from_asset(tokens))
        return PretrainModel(build(EncoderConfig, settings), build(PredictionConfig, settings))


class _Uninitialised(TorchFunctionMode):
    """Skips drawing weights that are about to be overwritten, which is most of the time to load.

    The meta device would too, but it leaves buffers empty and imports torch's compiler. Values are
    also counted before they are allocated, since wrong settings could ask for any number.
    """

    def __init__(self, values: int, message: str) -> None:
        super().__init__()
        self._left, self._message = values, message

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        if args and func in (torch.empty, torch.zeros, torch.full, torch.rand, torch.randn):
            self._left -= math.prod(args if isinstance(args[0], int) else args[0])
            require(self._left >= 0, self._message)
        return func(*args, **kwargs)


def open_model(name: str | Path) -> StoredModel:
    """An experiment means the plain weights of its newest intact checkpoint."""
    path = Path(name).expanduser()
    if isinstance(name, str) and not path.exists() and hub.is_repository(name):
        path = hub.download(name)
    if folder.is_exported(path):
        return _open_exported(path)
    if path.is_dir():
        newest = Experiment(path).newest()
        if newest is None:
            raise UserError(f"{path}: holds no intact checkpoint")
        require(newest.step, f"{path}: its run has saved no trained weights yet")
        content = archive.load(newest.path, "checkpoint")
        return StoredModel.of(content, str(newest.path.relative_to(path)))
    content = archive.load(path, "checkpoint")
    verify_weights(path)
    if "tokens" in content["assets"] and not archive.is_foreign(content):
        folder.check_tokens(content["assets"]["tokens"], path)
    return StoredModel.of(content, path.name)


def _open_exported(path: Path) -> StoredModel:
    config = folder.read_config(path)
    if config["format"] == "icefall":
        return replace(open_model(path / ICEFALL_CHECKPOINT), origin=config["origin"])
    folder.verify_binaries(path, config)
    is_onnx = config["format"] == "onnx"
    stored = StoredModel(
        config["task"],
        config["settings"],
        {} if is_onnx else folder.read_tensors(path / folder.WEIGHTS),
        folder.read_assets(path, config),
        (path.resolve().name,),
        path if is_onnx else None,
        config["origin"],
    )
    try:
        stored.network_settings()
    except UserError as error:
        raise UserError(f"{path / folder.CONFIG}: {error}") from None
    return stored
