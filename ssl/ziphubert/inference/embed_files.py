"""Embedding files and folders."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ziphubert.data.audio import SAMPLE_RATE, AudioError
from ziphubert.data.stream import stream_audio
from ziphubert.errors import UserError, if_out_of_memory, require
from ziphubert.files import atomic_write
from ziphubert.inference.embed_config import EmbedConfig, Pooling
from ziphubert.inference.embedding import Stretch, embed_recordings
from ziphubert.inference.files import gather_audio, output_paths
from ziphubert.inference.layers import check_layer, open_up_to, stack_count, weights_digest
from ziphubert.inference.runtime import Encoder, TorchEncoder
from ziphubert.inference.teachers import OURS, open_codebook
from ziphubert.labels.kmeans import nearest
from ziphubert.train.models import StoredModel, open_model
from ziphubert.train.selection import Selected, select_model
from ziphubert.train.selection_config import SelectionConfig

log = logging.getLogger(__name__)


def embed_files(config: EmbedConfig) -> None:
    """A file that cannot be read is reported at once, and fails the command after the others."""
    files, problems = gather_audio(config.audio)
    if not files:
        raise UserError("; ".join(map(str, problems)))
    outputs = _outputs(files, config)
    encoder, layer, centres = _open(config)
    config.out.mkdir(parents=True, exist_ok=True)
    for problem in problems:
        log.error("%s", problem)

    recordings = (stream_audio(path, config.channel) for path in outputs)
    embedded = embed_recordings(encoder, recordings, [layer], config.max_duration)
    failed = len(problems)
    with (
        _Progress(len(outputs), encoder.config.front_end.hop) as progress,
        if_out_of_memory("out of memory; lower --max-duration"),
    ):
        for (path, output), stretches in zip(outputs.items(), embedded, strict=True):
            parts = _finite(progress.counting(stretches), path)
            if config.pool:
                parts = _pooled(parts, config.pool, path)
            elif centres is not None:
                parts = (nearest(part, centres)[0] for part in parts)
            # On a file system that ignores case, an earlier recording may have made it.
            _refuse_to_replace(output, config)
            try:
                _write_npy(output, parts)
            except AudioError as error:
                with tqdm.external_write_mode():
                    log.error("%s", error)
                failed += 1
            progress.update()
    require(not failed, f"{failed} of {len(files) + len(problems)} inputs could not be embedded")


def _outputs(files: list[Path], config: EmbedConfig) -> dict[Path, Path]:
    outputs = output_paths(files, config.out, ".npy")
    if config.skip_existing:
        outputs = {file: output for file, output in outputs.items() if not output.exists()}
        log.info("Keeping %d of %d files", len(files) - len(outputs), len(files))
    for output in outputs.values():
        _refuse_to_replace(output, config)
    return outputs


def _refuse_to_replace(output: Path, config: EmbedConfig) -> None:
    require(
        config.overwrite or not output.exists(),
        f"{output}: exists; --overwrite 1 replaces such files and --skip-existing 1 keeps them",
    )


def _open(config: EmbedConfig) -> tuple[Encoder, int | None, Tensor | None]:
    """The encoder, its layer, and the centres of the clusters if ids are wanted."""
    if config.codebook and config.checkpoints == SelectionConfig():
        selected = Selected(open_model(config.model), "")  # no average, as in `label --teacher`
    else:
        selected = select_model(config.model, config.checkpoints)
    stored, layer, centres = selected.model, config.layer, None
    if layer is not None:
        check_layer(layer, stack_count(stored), config.model)
    if config.codebook:
        layer, centres = _clusters(config.codebook, stored, config)
    encoder = open_up_to(stored, layer)
    if config.use_bf16:
        if not isinstance(encoder, TorchEncoder):
            raise UserError(f"{config.model}: is an ONNX export, which --use-bf16 cannot change")
        encoder.use_bfloat16()
    log.info("Embedding %s with %s", f"layer {layer}" if layer else "output", selected.describe())
    return encoder, layer, None if centres is None else centres.to(encoder.device)


def _clusters(path: Path, stored: StoredModel, config: EmbedConfig) -> tuple[int, Tensor]:
    """Centres mean something only in the space of the very layer that they were fitted on."""
    codebook = open_codebook(path)
    remedy = f"`ziphubert label --teacher {config.model} --layer K` fits one on this model"
    require(
        codebook["features"] == OURS,
        f"{path}: its codebook was fitted on {codebook['features']} features; {remedy}",
    )
    layer = codebook["layer"]
    require(
        config.layer in (None, layer),
        f"--layer is {config.layer}, but the codebook of {path} was fitted on layer {layer}",
    )
    require(
        codebook["weights"] == weights_digest(stored, layer),
        f"{path}: its codebook was fitted on other weights, those of "
        f"{codebook['teacher'] or 'its teacher'}; "
        f"give that as the model, or {remedy}",
    )
    return layer, torch.from_numpy(codebook["centres"])


class _Progress(tqdm):
    """It also counts audio, so that it moves within one long file."""

    def __init__(self, files: int, hop: int) -> None:
        super().__init__(total=files, unit="file", miniters=0, smoothing=0, disable=None)
        self._frame_seconds, self._frames = hop / SAMPLE_RATE, 0

    def counting(self, stretches: Iterable[Stretch]) -> Iterator[Tensor]:
        for (features,) in stretches:
            self._frames += len(features)
            audio = self.format_interval(self._frames * self._frame_seconds)
            self.set_postfix_str(f"{audio} of audio", refresh=False)
            self.update(0)
            yield features


def _finite(parts: Iterable[Tensor], path: Path) -> Iterator[Tensor]:
    for part in parts:
        if not part.isfinite().all():
            raise AudioError(path, "gives features that are not finite")
        yield part


def _pooled(parts: Iterable[Tensor], pooling: Pooling, path: Path) -> Iterator[Tensor]:
    frames, total, squares = 0, torch.zeros(()), torch.zeros(())
    for part in map(Tensor.double, parts):
        frames += len(part)
        total, squares = total + part.sum(0), squares + part.square().sum(0)
    if not frames:
        raise AudioError(path, "is shorter than one frame, so there is nothing to pool")
    yield (mean := total / frames).float()
    if pooling == "mean-std":
        yield (squares / frames - mean.square()).clamp(min=0).sqrt().float()


def _write_npy(path: Path, parts: Iterator[Tensor]) -> None:
    """The parts, joined along their first axis, with only one in memory at a time."""
    arrays = (part.contiguous().cpu().numpy() for part in parts)
    first = next(arrays)
    header, rows = np.lib.format.header_data_from_array_1_0(first), len(first)
    with atomic_write(path) as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        stream.write(first.tobytes())
        for array in arrays:
            stream.write(array.tobytes())
            rows += len(array)
        stream.seek(0)  # NumPy pads a header so that the first axis can grow in place
        np.lib.format.write_array_header_1_0(stream, header | {"shape": (rows, *first.shape[1:])})
