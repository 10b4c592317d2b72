"""The Free Spoken Digit Dataset: 3000 clips, nearly all under a second long."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from egs.options import Options
from egs.recipe import Recipe
from egs.stages import Stage

from ziphubert.errors import UserError, require

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CLIP_NAME = re.compile(r"(?P<digit>[0-9])_.+_(?P<take>[0-9]+)\.(wav|flac)", re.IGNORECASE)
FIRST_DEV_TAKE, FIRST_TRAIN_TAKE = 5, 10  # the takes before 5 are the official test set


class SpokenDigits(Recipe):
    default_preset = "tiny"
    takes = ("audio",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.audio is None:
            raise UserError("the fsdd recipe needs --audio FOLDER, a copy of the corpus")
        recordings = options.audio / "recordings"
        self.audio = (recordings if recordings.is_dir() else options.audio).absolute()
        require(self.audio.is_dir(), f"{options.audio}: no such folder")

    def prepare_stages(self) -> Iterator[Stage]:
        yield self.folder_stage(self.audio, self.transcripts_file(transcripts(self.audio)))


def transcripts(folder: Path) -> str:
    """A table of what the file names say: the word, and by the take the split."""
    clips = [clip for path in sorted(folder.iterdir()) if (clip := CLIP_NAME.fullmatch(path.name))]
    require(clips, f"{folder}: has no recordings with names like 7_jackson_32.wav")
    text = io.StringIO()
    table = csv.writer(text, delimiter="\t", lineterminator="\n")
    table.writerow(["path", "split", "text"])
    for clip in clips:
        take = int(clip["take"])
        split = "test" if take < FIRST_DEV_TAKE else "dev" if take < FIRST_TRAIN_TAKE else "train"
        table.writerow([folder / clip[0], split, DIGITS[int(clip["digit"])]])
    return text.getvalue()


RECIPE = SpokenDigits
