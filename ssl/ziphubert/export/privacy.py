"""Removing what a model's assets say about the machine that made them."""

from pathlib import Path
from typing import Any

from ziphubert.asr.tokens import Tokens, parse_sentencepiece

# The fields of SentencePiece's trainer settings that name files.
_TRAINER_FILES = ("input", "model_prefix", "seed_sentencepieces_file")


def without_paths(assets: dict[str, Any]) -> dict[str, Any]:
    assets = dict(assets)
    if "tokens" in assets and assets["tokens"]["sentencepiece"]:
        tokens = Tokens.from_asset(assets["tokens"])
        assert tokens.sentencepiece is not None
        model = _without_training_files(tokens.sentencepiece)
        assets["tokens"] = Tokens(tokens.pieces, tokens.normaliser, model).to_asset()
    teacher = assets.get("codebook", {}).get("teacher")
    if Path(str(teacher)).is_absolute():  # a repository's name may stay
        assets["codebook"] = assets["codebook"] | {"teacher": None}
    return assets


def _without_training_files(serialised: bytes) -> bytes:
    model = parse_sentencepiece(serialised)
    for field, _ in model.trainer_spec.ListFields():
        if field.name in _TRAINER_FILES:
            model.trainer_spec.ClearField(field.name)
    for spec in (model.normalizer_spec, model.denormalizer_spec):
        if spec.HasField("normalization_rule_tsv"):
            spec.ClearField("normalization_rule_tsv")
    return model.SerializeToString()
