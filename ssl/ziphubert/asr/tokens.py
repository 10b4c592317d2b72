"""A recogniser's vocabulary: characters or SentencePiece units, with its text normalisation."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ziphubert.asr.text import UNKNOWN_TEXT, WORD_START, Normaliser
from ziphubert.errors import UserError, require

VERSION = 1
BLANK_PIECE, UNKNOWN_PIECE = "<blk>", "<unk>"
RESERVED_PIECES = 3  # of a trained SentencePiece model: icefall's <blk>, <sos/eos> and <unk>


class Tokens:
    """Token 0 is the blank. Every word, the first too, starts with "▁" or a piece that does."""

    def __init__(
        self, pieces: Sequence[str], normaliser: Normaliser, sentencepiece: bytes | None = None
    ) -> None:
        self.pieces, self.normaliser, self.sentencepiece = list(pieces), normaliser, sentencepiece
        self._numbers = {piece: number for number, piece in enumerate(pieces)}
        self._processor = None if sentencepiece is None else _processor(sentencepiece)
        self._by_letter = all(len(piece) == 1 or piece[0] in "<#" for piece in pieces)
        if self._processor is None:
            self._shift, self.unknown = 0, self._numbers[UNKNOWN_PIECE]
        else:
            self._shift = len(pieces) - len(self._processor)  # 1 if the model had no blank
            self.unknown = self._processor.unk_id() + self._shift

    def __len__(self) -> int:
        return len(self.pieces)

    def normalise(self, text: str) -> str:
        return self.normaliser(text)

    def encode(self, text: str) -> list[int]:
        """The tokens of the normalised text; never the blank."""
        return self._split(self.normalise(text))

    def knows(self, character: str) -> bool:
        return self.unknown not in self._split(character)

    def _split(self, text: str) -> list[int]:
        if self._processor is not None:
            # icefall's own models read the text "<blk>" as the blank.
            return [n + self._shift or self.unknown for n in self._processor.encode(text)]
        require(
            self._by_letter,
            "a tokens.txt of word pieces does not say how to spell; give its --bpe-model",
        )
        spelt = "".join(WORD_START + word for word in text.split())
        return [self._numbers.get(character, self.unknown) for character in spelt]

    def decode(self, ids: Iterable[int]) -> str:
        """Blanks are passed over."""
        numbers = [int(number) for number in ids if number]
        if self._processor is not None:
            text = self._processor.decode([number - self._shift for number in numbers])
        else:
            text = "".join(UNKNOWN_TEXT if n == self.unknown else self.pieces[n] for n in numbers)
        return " ".join(text.replace(WORD_START, " ").split())

    def to_asset(self) -> dict[str, Any]:
        """Plain values, which JSON can hold too."""
        return {
            "version": VERSION,
            "pieces": self.pieces,
            "normaliser": asdict(self.normaliser),
            "sentencepiece": self.sentencepiece and base64.b64encode(self.sentencepiece).decode(),
        }

    @classmethod
    def from_asset(cls, asset: dict[str, Any]) -> "Tokens":
        require(
            asset["version"] <= VERSION,
            f"the tokens have format version {asset['version']}; upgrade ziphubert to read them",
        )
        model = asset["sentencepiece"] and base64.b64decode(asset["sentencepiece"])
        return cls(asset["pieces"], Normaliser(**asset["normaliser"]), model)

    @classmethod
    def of_characters(cls, characters: Iterable[str], normaliser: Normaliser) -> "Tokens":
        """For the characters of normalised text."""
        alphabet = sorted(set(characters) - {" "})
        return cls([BLANK_PIECE, UNKNOWN_PIECE, WORD_START, *alphabet], normaliser)

    @classmethod
    def of_sentencepiece(cls, model: bytes, normaliser: Normaliser) -> "Tokens":
        processor = _processor(model)
        pieces = [processor.id_to_piece(number) for number in range(len(processor))]
        blank = [] if pieces[0] == BLANK_PIECE else [BLANK_PIECE]
        return cls(blank + pieces, normaliser, model)

    @classmethod
    def from_bpe_model(cls, path: Path, normaliser: Normaliser) -> "Tokens":
        try:
            return cls.of_sentencepiece(path.read_bytes(), normaliser)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from error
        except (RuntimeError, IndexError):
            raise UserError(f"{path}: not a SentencePiece model") from None

    @classmethod
    def train_bpe(cls, texts: Iterable[str], size: int, normaliser: Normaliser) -> "Tokens":
        """At most `size` tokens that cover every character of the normalised `texts`.

        Byte-pair merges rest on whole-number counts, so every machine arrives at the same model.
        """
        from sentencepiece import SentencePieceTrainer

        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=(text for text in texts if text),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=2**30,
            control_symbols=[BLANK_PIECE, "<sos/eos>"],
            unk_id=2,
            bos_id=-1,
            eos_id=-1,
            unk_surface=UNKNOWN_TEXT,
            num_threads=1,
            minloglevel=2,
        )
        return cls.of_sentencepiece(model.getvalue(), normaliser)


def parse_sentencepiece(model: bytes) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        return ModelProto.FromString(model)
    except DecodeError as error:
        raise RuntimeError(str(error)) from None  # as SentencePiece does for other faults


def _processor(serialised: bytes) -> Any:
    """It rewrites no text. By default it would apply NFKC, and learn other text than is scored."""
    from sentencepiece import SentencePieceProcessor

    model = parse_sentencepiece(serialised)
    model.normalizer_spec.precompiled_charsmap = model.denormalizer_spec.precompiled_charsmap = b""
    model.trainer_spec.unk_surface = UNKNOWN_TEXT
    processor = SentencePieceProcessor()
    processor.load_from_serialized_proto(model.SerializeToString())
    return processor
