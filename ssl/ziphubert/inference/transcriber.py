"""A recogniser with its tokens and its search: from audio to timed words."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ziphubert.asr.hypothesis import Hypothesis
from ziphubert.asr.spelling import Word, is_unspaced, joined, timed_words
from ziphubert.asr.tokens import Tokens
from ziphubert.data.audio import FRAME_WIDTH, SAMPLE_RATE, AudioError
from ziphubert.errors import if_out_of_memory, require
from ziphubert.inference.layers import open_up_to
from ziphubert.inference.onnx_graphs import LOG_PROBS, PROJECTED, OnnxEncoder
from ziphubert.inference.runtime import Encoder, TorchEncoder
from ziphubert.inference.search_config import SearchConfig
from ziphubert.inference.searches import Search, choose_method, make_search
from ziphubert.inference.windows import process_recordings, windows_of
from ziphubert.train.models import StoredModel

Key = TypeVar("Key")
Encode = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # wave, samples -> output, frames

# A CPU is no faster on larger batches, which only cost memory.
BATCH_SECONDS = {"cpu": 20.0, "cuda": 400.0}
# A search pays for each frame, and hardly for each row, so it takes several batches at once.
SEARCH_SECONDS = 200.0


class Transcript(NamedTuple, Generic[Key]):
    key: Key
    words: list[Word]
    error: AudioError | None  # if the audio could not be read to its end; there are no words then

    @property
    def text(self) -> str:
        return joined(self.words)


@dataclass(frozen=True)
class Transcriber:
    """It knows the model only as `encode` and `search`, so another runtime can supply them."""

    encode: Encode
    search: Search
    method: str
    tokens: Tokens
    frame_seconds: float
    batch_seconds: float

    def transcripts(
        self, recordings: Iterable[tuple[Key, Iterable[np.ndarray]]], max_window: float
    ) -> Iterator[Transcript[Key]]:
        """Of recordings given as blocks of 16 kHz mono audio, in their order."""
        windows = ((key, windows_of(blocks, max_window)) for key, blocks in recordings)
        seconds = max(self.batch_seconds, SEARCH_SECONDS)
        for done in process_recordings(windows, self._recognise, seconds):
            yield Transcript(done.key, [] if done.error else self._words(done.results), done.error)

    @torch.inference_mode()
    def _recognise(self, wave: Tensor, samples: Tensor) -> list[Hypothesis]:
        with if_out_of_memory("out of memory; lower --max-duration or --max-window"):
            return self.search(*self._encode_in_batches(wave, samples))

    def _encode_in_batches(self, wave: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        rows = max(1, int(self.batch_seconds * SAMPLE_RATE) // wave.shape[1])
        parts = [
            self.encode(part[:, : max(FRAME_WIDTH, *counts.tolist())], counts)
            for part, counts in zip(wave.split(rows), samples.split(rows), strict=True)
        ]
        outputs = [row for output, _ in parts for row in output]
        return pad_sequence(outputs, batch_first=True), torch.cat([frames for _, frames in parts])

    def _words(self, results: list[tuple[int, Hypothesis]]) -> list[Word]:
        words: list[Word] = []
        for first, found in results:
            more = list(timed_words(found, self.tokens, self.frame_seconds, first / SAMPLE_RATE))
            if words and more and is_unspaced(words[-1].text[-1]) and is_unspaced(more[0].text[0]):
                more[0] = more[0]._replace(spaced=False)
            words += more
        return words


def open_transcriber(
    stored: StoredModel, name: str | Path, config: SearchConfig, batch_seconds: float | None = None
) -> Transcriber:
    """`name` is for messages."""
    tokens = tokens_of(stored.assets, name)
    return make_transcriber(open_up_to(stored, None), tokens, name, config, batch_seconds)


def tokens_of(assets: dict[str, Any], name: str | Path) -> Tokens:
    require(
        "tokens" in assets,
        f"{name}: is a pretrained model without a recogniser's head; `ziphubert finetune` adds one",
    )
    return Tokens.from_asset(assets["tokens"])


def make_transcriber(
    encoder: Encoder,
    tokens: Tokens,
    name: str | Path,
    config: SearchConfig,
    batch_seconds: float | None = None,
) -> Transcriber:
    """Around the encoder of a recogniser, on either runtime."""
    assert isinstance(encoder, TorchEncoder | OnnxEncoder)
    heads: Any = encoder.model if isinstance(encoder, TorchEncoder) else encoder.heads
    method = choose_method(heads, config, name)

    def encode(wave: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(encoder, OnnxEncoder):
            wanted = LOG_PROBS if method.startswith("ctc") else PROJECTED
            (output,), lengths = encoder.outputs(wave, samples, [wanted])
        else:
            (output,), lengths = encoder(wave, samples)
        return output, lengths

    search = make_search(method, heads, tokens, config)
    frame_seconds = encoder.config.front_end.hop / SAMPLE_RATE
    batch_seconds = batch_seconds or BATCH_SECONDS[encoder.device.type]
    return Transcriber(encode, search, method, tokens, frame_seconds, batch_seconds)
