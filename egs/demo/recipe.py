"""The English Asterisk prompts: 24 minutes of one speaker."""

import sys
from collections.abc import Iterator

from egs.recipe import LOCAL, Recipe
from egs.stages import Stage


class Demo(Recipe):
    default_preset = "tiny-mel"

    def download_stages(self) -> Iterator[Stage]:
        download = self.work / "download"
        fetch = [sys.executable, str(LOCAL / "demo.py"), "--out", str(download)]
        yield Stage(0, "get the data", fetch, download, "transcripts.tsv")

    def prepare_stages(self) -> Iterator[Stage]:
        download = self.work / "download"
        yield self.folder_stage(download / "audio", download / "transcripts.tsv")


RECIPE = Demo
