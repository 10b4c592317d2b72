"""The table's test error rates as bars."""

from collections.abc import Sequence
from pathlib import Path

from egs.ablation.results import Outcome, front_end, in_order
from matplotlib import style
from matplotlib.figure import Figure

from ziphubert.files import atomic_write
from ziphubert.report.page import COLOURS, STYLE

_GREY, _PALE = "#8c8c8c", "#cfcfcf"
_BAR_HEIGHT = 0.42  # inches
_STYLE = STYLE | {"axes.grid.axis": "x", "axes.axisbelow": True}


def draw_scores(outcomes: Sequence[Outcome], path: Path) -> None:
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(5.5, 0.6 + _BAR_HEIGHT * len(outcomes)))
        axes = figure.subplots()
        for outcome in in_order(outcomes):
            arm, rates, mean = outcome.arm, outcome.rates("test", "cer"), outcome.cer
            bar = axes.barh(
                f"{front_end(arm)}: {arm.title} ({outcome.minutes:.0f} min)",
                mean,
                xerr=[[mean - min(rates)], [max(rates) - mean]] if rates[1:] else None,
                color=COLOURS[0] if arm.pretrained else _PALE if arm.all_text else _GREY,
            )
            axes.bar_label(bar, fmt="%.1f", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_title("Character error rate on unseen speakers, %")
        with atomic_write(path) as stream:
            figure.savefig(stream, format="png")
