import json
import os
import re

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import spoken
from synthetic import RATE
from ziphubert.asr.scoring import count_errors
from ziphubert.cli.main import main


@pytest.fixture
def transcribe(recogniser, capsysbinary):
    def run(*arguments, model=recogniser):
        capsysbinary.readouterr()
        main(["transcribe", *map(str, [model, *arguments])])
        return os.fsdecode(capsysbinary.readouterr().out)

    return run


def write(path, text="abc fed"):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(os.fsencode(path), spoken.say(text, np.random.default_rng(0)), RATE)
    return path


def test_a_folder_gives_the_text_that_decode_scores(
    transcribe, recogniser, spoken_corpus, tmp_path, caplog
):
    places = ["--exp-dir", recogniser, "--manifest-dir", spoken_corpus, "--res-dir", tmp_path]
    main(["decode", *map(str, places)])
    recogs = next(tmp_path.glob("*/recogs-dev-*")).read_text()
    clips = sorted(spoken_corpus.glob("1-*.wav"))
    with caplog.at_level("INFO"):
        lines = transcribe(*clips).splitlines()
        transcribe(clips[0], model=recogniser / "epoch-10.pt")
    for clip, (path, text) in zip(clips, (line.split("\t") for line in lines), strict=True):
        assert path == str(clip) and f"{clip.stem}:\thyp={text.split()}\n" in recogs
    first, last = json.loads((tmp_path / "last-decode.json").read_text())["sources"]
    assert f"snapshots from {first} to {last}" in caplog.text
    assert "the weights of epoch-10.pt" in caplog.text


def test_every_format_rate_and_name_gives_the_same_text(transcribe, tmp_path):
    wave, _ = soundfile.read(write(tmp_path / "a.wav"))
    write(tmp_path / "sub, folder" / "tab\there.FLAC")
    write(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    high = resample_poly(wave, 441, 160)
    soundfile.write(tmp_path / "stereo.wav", np.stack([high, high], 1), 44100)
    soundfile.write(tmp_path / "lossy.mp3", high, 44100, compression_level=0)
    (tmp_path / "notes.txt").write_text("not audio")
    rows = [line.split("\t") for line in transcribe(tmp_path, tmp_path / "a.wav").splitlines()]
    assert len(rows) == 5 and {text for _, text in rows} == {"abc fed"}
    lines = transcribe(tmp_path, "--format", "json").splitlines()
    assert all(os.path.exists(json.loads(line)["path"]) for line in lines)  # noqa: PTH110


def test_bad_files_are_reported_and_the_rest_are_done(transcribe, tmp_path, capsysbinary, caplog):
    for name in ("a.wav", "z.wav"):
        write(tmp_path / name)
    (tmp_path / "broken.wav").write_bytes(b"RIFF and no more")
    soundfile.write(tmp_path / "nan.wav", [0.1, np.nan] * 999, RATE, "FLOAT")
    with pytest.raises(SystemExit, match="3 of 5 inputs could not be transcribed"):
        transcribe(tmp_path / "absent.wav", tmp_path)
    assert capsysbinary.readouterr().out.count(b"\tabc fed\n") == 2
    for cause in ("absent.wav: No such file", "broken.wav: is corrupt", "nan.wav: has samples"):
        assert caplog.text.count(cause) == 1


def test_the_shortest_clips_and_silence_get_a_line_each(transcribe, tmp_path, caplog):
    for samples in (0, 1, 399, 400):
        soundfile.write(tmp_path / f"{samples}.wav", spoken.noise(1)[:samples], RATE)
    soundfile.write(tmp_path / "silence.wav", spoken.noise(5) / 1000, RATE)
    clips = sorted(tmp_path.iterdir())
    together = transcribe(tmp_path)
    assert together == "".join(map(transcribe, clips))
    assert all(f"{clip}\t\n" in together for clip in clips if clip.stem != "400")
    assert "silence.wav: no word was recognised" in caplog.text


@pytest.mark.parametrize("method", ["greedy_search", "ctc_prefix_beam_search"])
def test_words_of_a_long_file_are_timed_where_they_were_said(transcribe, tmp_path, method):
    pieces, spans = [], []
    for wave, text in spoken.utterances(30, 3).values():
        start = sum(map(len, pieces)) / RATE
        spans.append((start, start + len(wave) / RATE, text))
        pieces += [wave, spoken.noise(3) / 33]
    soundfile.write(tmp_path / "long.flac", np.concatenate(pieces), RATE)
    flags = [tmp_path / "long.flac", "--max-duration", 3, "--decoding-method", method]

    found = json.loads(transcribe(*flags, "--format", "json"))
    assert found["text"] == " ".join(word["word"] for word in found["words"])
    heard = [
        " ".join(
            w["word"] for w in found["words"] if start - 0.4 < w["start"] < w["end"] < end + 0.4
        )
        for start, end, _ in spans
    ]
    assert " ".join(heard).split() == found["text"].split()
    errors = [count_errors(span[2], text) for span, text in zip(spans, heard, strict=True)]
    assert sum(e["char_errors"] for e in errors) < 0.3 * sum(e["chars"] for e in errors)

    clock = r"\d\d:\d\d:\d\d,\d{3}"
    cues = re.findall(rf"\d+\n{clock} --> {clock}\n(.+)\n\n", transcribe(*flags, "--format", "srt"))
    assert cues == heard


def test_out_gets_a_file_per_recording_and_loses_none(transcribe, tmp_path):
    audio, out = tmp_path / "audio", tmp_path / "out"
    for name in ("a.wav", "a.flac", "b.1.wav", "sub/a.wav"):
        write(audio / name)
    with pytest.raises(SystemExit, match="give --out"):
        transcribe(audio, "--format", "srt")
    assert transcribe(audio, "--out", out) == ""
    written = {str(path.relative_to(out)): path.read_text() for path in out.rglob("*.txt")}
    assert written == dict.fromkeys(
        ["a.wav.txt", "a.flac.txt", "b.1.txt", "sub/a.txt"], "abc fed\n"
    )

    (out / "b.1.txt").write_text("corrected")
    with pytest.raises(SystemExit, match="exists; --overwrite 1"):
        transcribe(audio, "--out", out)
    assert (out / "b.1.txt").read_text() == "corrected"
    transcribe(audio, "--out", out, "--overwrite", 1)
    assert (out / "b.1.txt").read_text() == "abc fed\n"


def test_two_names_of_one_output_file_lose_no_transcript(transcribe, tmp_path):
    """As on a file system that ignores case."""
    audio, out = tmp_path / "audio", tmp_path / "out"
    write(audio / "a/talk.wav")
    write(audio / "b/talk.wav")
    (out / "a").mkdir(parents=True)
    (out / "b").symlink_to("a")
    with pytest.raises(SystemExit, match=r"b/talk.txt: exists"):
        transcribe(audio, "--out", out)
