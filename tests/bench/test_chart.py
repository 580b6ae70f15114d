import json
import re

import numpy as np

from skipstone.bench.compare.chart import draw_chart
from tests.docs.pages import ROOT


def markers(file):
    """Where the points are, on a scale from 0 to 1, so that fonts and margins do not matter."""
    found = re.findall(r'<g clip-path[^>]*>\s*<use \S+ x="(\S+)" y="(\S+)"', file.read_text())
    places = np.array(found, float)
    return (places - places.min(axis=0)) / np.ptp(places, axis=0)


def test_the_saved_points_are_those_of_the_published_chart(tmp_path):
    saved = json.loads((ROOT / "docs/speed.json").read_text())
    draw_chart(saved["charts"], saved["caption"], tmp_path / "speed.svg")
    published = markers(ROOT / "docs/speed.svg")
    np.testing.assert_allclose(markers(tmp_path / "speed.svg"), published, atol=1e-3)
