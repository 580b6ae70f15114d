"""A picture of acceptance against training time."""

import io
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from skipstone.train.files import write_whole
from skipstone.train.trainer import Evaluation


def plot_curve(curve: Sequence[Evaluation], file: Path) -> bool:
    """Whether it could: an hour's run must not fail for want of matplotlib."""
    if find_spec("matplotlib") is None:
        return False
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([p.seconds / 60 for p in curve], [p.length for p in curve], marker="o")
    axes.set(xlabel="Minutes of training", ylabel="Acceptance length, held out")
    axes.set_ylim(bottom=1)
    axes.grid(alpha=0.3)
    picture = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):  # As text, and not as outlines.
        figure.savefig(picture, format="svg")
    write_whole(file, picture.getvalue())
    return True
