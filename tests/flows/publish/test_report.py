import html
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows.publish.report import chart
from flows.publish.report.page import render, write_report
from registry.bundle.evidence import Figures
from registry.escape import printable
from tests.support.bundles import write_bundle
from tests.support.publishing import AWKWARD, awkward, searched, with_variant


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundle"))


def test_it_has_every_section_and_fetches_nothing(manifest, tmp_path):
    [evidence] = manifest.variants["int8"].evidence
    evidence = evidence.replace(by_kind={"short texts": Figures(cosine_mean=0.9985)})
    rolled = with_variant(manifest, "int8", evidence=(evidence.replace(rollout=[evidence.parity.model_dump()] * 4),))
    page = render(searched(tmp_path, rolled.replace(task="flow")), "m")
    sections = {"Lineage", "Fidelity against latency", "Latency by shape", "Error by rollout step", "Worst samples"}
    assert sections | {"Hardware", "The int8 search"} <= set(re.findall("<h2>(.*)</h2>", page))
    assert "<dt>short texts</dt><dd>mean cosine 0.9985" in page
    assert page.count("<svg") == 3 and evidence.host.cpu in html.unescape(page)
    assert not re.search(r"<script|<link|src=|href=|url\(", page)


def test_a_bundle_with_nothing_measured_still_has_a_report(manifest):
    bare = with_variant(with_variant(manifest, "int8", evidence=()), "onnx", evidence=(), status="failed", files=())
    assert "Nothing was measured" in render(bare, "m")


def test_users_text_stays_text(manifest, tmp_path):
    write_report(tmp_path, awkward(tmp_path, manifest), AWKWARD)
    page = (tmp_path / "report.html").read_text()
    assert not re.search("<img|<script|\x1b", page)
    assert html.unescape(page).count(printable(AWKWARD)) >= 8
    titles = ElementTree.parse(tmp_path / "int8-search.svg").iterfind(".//{*}title")
    assert [title.text for title in titles] == [printable(AWKWARD)]


@given(st.lists(st.tuples(st.floats(0, 1e7), st.floats(0, 1e300)), min_size=1, max_size=6))
def test_every_point_lies_inside_the_frame(points):
    drawn = chart.chart([chart.Series("label", [point], "#000") for point in points], "x", "y")
    assert len(drawn.x_ticks) <= 8 and len(drawn.y_ticks) <= 13
    for placed in drawn.placed:
        [(x, y)] = placed.points
        assert chart.LEFT <= x <= chart.RIGHT and chart.TOP <= y <= chart.BOTTOM


def test_a_failed_variant_is_never_green_and_commands_are_set_as_code(tmp_path):
    manifest = write_bundle(tmp_path, broken=["int8"]).replace(notes=("Run `ortship <verify>`.",))
    html = render(manifest, "m")
    assert 'fill="#c0362c" stroke="none" font-weight="600">int8 (failed)' in html
    assert "#1a7f4b" not in html and 'class="verdict passed"' not in html
    assert "Run <code>ortship &lt;verify&gt;</code>." in html
