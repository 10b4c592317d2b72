"""The fine-tuning task: a pretrained encoder and fresh heads learn from transcripts."""

import hashlib
import json
import logging
from collections.abc import Iterator
from typing import Any

from ziphubert.asr.scoring import percent
from ziphubert.asr.tokens import Tokens
from ziphubert.asr.vocabulary import choose_tokens
from ziphubert.data.index import CutIndex, open_split
from ziphubert.errors import require
from ziphubert.train.finetuning_config import FinetuneConfig
from ziphubert.train.finetuning_data import UNUSED_CUTS, PaddedSource
from ziphubert.train.finetuning_loss import TrainableRecogniser
from ziphubert.train.inherit import run_so_far
from ziphubert.train.models import StoredModel, open_model
from ziphubert.train.task import Source, Sums

log = logging.getLogger(__name__)
REPORT_VERSION = 1


class Finetuning:
    name = "finetune"

    def __init__(self, config: FinetuneConfig) -> None:
        self.settings = config
        train, dev = (
            open_split(config.manifest_dir, split, full_libri=config.full_libri)
            for split in ("train", "dev")
        )
        require(
            next(_transcripts(train), None) is not None,
            f"{config.manifest_dir}: no training cut has a transcript; "
            "`ziphubert prepare --transcripts FILE` adds them",
        )
        begun = run_so_far(config.training.exp_dir, self.name)
        self.pretrained = None if begun else config.pretrained_dir
        self.tokens = self._tokens(train, begun)
        self._sources = {
            "train": PaddedSource(train, self.tokens, config, training=True),
            "dev": PaddedSource(dev, self.tokens, config, training=False),
        }
        self.train: Source = self._sources["train"]
        self.dev: Source = self._sources["dev"]

    def _tokens(self, train: CutIndex, begun: StoredModel | None) -> Tokens:
        """A run keeps its tokens. A `--bpe-model` that is still there is checked against them."""
        if begun is None:
            return choose_tokens(lambda: _transcripts(train), self.settings.tokens)
        kept, path = Tokens.from_asset(begun.assets["tokens"]), self.settings.tokens.bpe_model
        if path is None or (not path.exists() and str(path) == begun.settings["bpe_model"]):
            return kept
        return Tokens.from_bpe_model(path, kept.normaliser)

    def build_model(self) -> TrainableRecogniser:
        model = TrainableRecogniser(self.settings.model, self.tokens)
        if self.pretrained:
            start = open_model(self.pretrained)
            model.encoder.load_state_dict(start.encoder_weights())
            log.info("The encoder starts from %s (%s)", self.pretrained, ", ".join(start.sources))
        return model

    def assets(self) -> dict[str, Any]:
        return {"tokens": self.tokens.to_asset()}

    def identity(self) -> dict[str, str]:
        return {"vocabulary": hashlib.sha256(json.dumps(self.assets()).encode()).hexdigest()}

    def reports(self) -> dict[str, str]:
        lines = (
            json.dumps({"split": split} | cut | {"version": REPORT_VERSION}) + "\n"
            for split, source in self._sources.items()
            for cut in source.unused()
        )
        return {UNUSED_CUTS: "".join(lines)}

    def summarise(self, sums: Sums) -> dict[str, float]:
        """Error rates of greedy searches, in percent. With both heads `wer` is the transducer's."""
        found = [sums[name] for name in ("transducer_errors", "ctc_errors") if name in sums]
        figures = {}
        for prefix, counts in zip(("", "ctc_"), found, strict=False):
            word_errors, words, char_errors, chars = counts.tolist()
            figures[f"{prefix}wer"] = percent(word_errors, words)
            figures[f"{prefix}cer"] = percent(char_errors, chars)
        return figures


def _transcripts(index: CutIndex) -> Iterator[str]:
    return (text for text in map(index.text, range(len(index))) if text is not None)
