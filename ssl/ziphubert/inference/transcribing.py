"""Transcribing files and folders."""

import logging
import sys
from pathlib import Path

from tqdm import tqdm

from ziphubert.asr.spelling import Word, joined
from ziphubert.data.stream import stream_audio
from ziphubert.errors import UserError, require
from ziphubert.files import write_text
from ziphubert.inference.config import Format, TranscribeConfig
from ziphubert.inference.files import gather_audio, output_paths
from ziphubert.inference.formats import as_json, as_line, as_srt
from ziphubert.inference.transcriber import open_transcriber
from ziphubert.train.selection import select_model

log = logging.getLogger(__name__)

SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt"}


def transcribe(config: TranscribeConfig) -> None:
    """A file that cannot be read is reported at once, and fails the command after the others."""
    files, problems = gather_audio(config.audio)
    if not files:
        raise UserError("; ".join(map(str, problems)))
    outputs = _outputs(files, config)
    selected = select_model(config.model, config.checkpoints)
    transcriber = open_transcriber(selected.model, config.model, config.search, config.max_duration)
    selected = selected.without_weights()
    log.info("Transcribing by %s with %s", transcriber.method, selected.describe())
    for problem in problems:
        log.error("%s", problem)

    failed = len(problems)
    recordings = ((path, stream_audio(path, config.channel)) for path in files)
    transcripts = transcriber.transcripts(recordings, config.max_window)
    quiet = None if outputs else True  # a bar would break up the lines on standard output
    for path, words, error in tqdm(transcripts, total=len(files), unit="file", disable=quiet):
        if error:
            log.error("%s", error)
            failed += 1
            continue
        if not words:
            log.warning("%s: no word was recognised", path)
        if outputs:
            # On a file system that ignores case, an earlier recording may have made it.
            _refuse_to_replace(outputs[path], config)
            write_text(outputs[path], _content(path, words, config.format))
        else:
            _print(path, words, config.format)
    require(not failed, f"{failed} of {len(files) + len(problems)} inputs could not be transcribed")


def _outputs(files: list[Path], config: TranscribeConfig) -> dict[Path, Path]:
    if config.out is None:
        require(
            config.format != "srt" or len(files) == 1,
            f"subtitles for {len(files)} recordings need a file each: give --out FOLDER",
        )
        return {}
    outputs = output_paths(files, config.out, SUFFIXES[config.format])
    for path in outputs.values():  # it may be a transcript that someone made by hand
        _refuse_to_replace(path, config)
    config.out.mkdir(parents=True, exist_ok=True)
    return outputs


def _refuse_to_replace(path: Path, config: TranscribeConfig) -> None:
    require(config.overwrite or not path.exists(), f"{path}: exists; --overwrite 1 replaces it")


def _content(path: Path, words: list[Word], format: Format) -> str:
    if format == "text":
        return joined(words) + "\n"
    return as_json(path, words) if format == "json" else as_srt(words)


def _print(path: Path, words: list[Word], format: Format) -> None:
    text = as_line(path, words) if format == "text" else _content(path, words, format)
    # As UTF-8 in any locale, and with a file name's own bytes.
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
