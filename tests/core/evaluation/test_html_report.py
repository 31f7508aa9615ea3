import sys

import pytest

from agcn_core.errors import AgcnError
from agcn_core.evaluation.html_report import write_report
from agcn_core.evaluation.results import SinglePathStats
from agcn_core.model.directory import ValidationRecord
from support.browser import launch_chromium, open_monitored_page
from support.synthetic_evaluation import build_synthetic_evaluation

MARKUP_VALUES = ('"><img src=x onerror=alert(1)>', "</table><script>1</script>{{ 7 * 7 }}")
MARKUP_NAME = "<b>$\\frac$ 模型</b>"


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    curve = tuple(ValidationRecord(samples=1000 * n, training_loss=1 / n, validation_loss=1.2 / n) for n in (1, 2, 3))
    result = build_synthetic_evaluation(tmp_path_factory.mktemp("synthetic"), MARKUP_VALUES, name=MARKUP_NAME)
    return result.model_copy(update={"curve": curve})


def test_write_report_is_self_contained_and_escapes_user_text(evaluation, tmp_path):
    file = tmp_path / "new" / "report.html"
    write_report(evaluation, file)
    with launch_chromium() as browser, open_monitored_page(browser, file.as_uri()) as page:
        page.goto(file.as_uri())
        assert page.inner_text("h1") == f"{MARKUP_NAME} on friends (u2u)"
        assert "is behind" in page.inner_text(".verdict")
        assert page.locator(".bars").first.locator("span").first.inner_text() == MARKUP_NAME
        assert page.locator("img, script").count() == 0 and page.locator("polyline").count() == 2
        heat_map = page.locator(".map").first
        assert heat_map.locator("th[scope=row]").all_text_contents() == list(MARKUP_VALUES)
        assert [cell.split()[0] for cell in heat_map.locator("td").all_inner_texts()] == [
            *("100.0%", "0.0%"),
            *("0.0%", "100.0%"),
        ]


@pytest.mark.parametrize("width", [360, 1024, 1280])
def test_write_report_fits_the_window_with_readable_text(evaluation, tmp_path, width):
    write_report(evaluation, file := tmp_path / "report.html")
    with launch_chromium() as browser, open_monitored_page(browser, file.as_uri()) as page:
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri())
        elements = "[...document.querySelectorAll('body *')]"
        assert page.evaluate(f"Math.max(...{elements}.map((node) => node.getBoundingClientRect().right))") <= width
        assert (
            page.evaluate(f"Math.min(...{elements}.map((node) => parseFloat(getComputedStyle(node).fontSize)))") >= 11
        )
        assert page.locator("dt").all_inner_texts() == page.locator(".plots h3").all_inner_texts() == ["AUC"]


def test_write_report_omits_sections_without_data(evaluation, tmp_path):
    minimal = evaluation.model_copy(
        update={"curve": (), "one_path": SinglePathStats(pairs=2, positives=0, link_rates=[], heat_maps=[])}
    )
    write_report(minimal, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<svg" not in page and "Link rate" not in page
    count = evaluation.by_paths["1"].pairs
    assert f"Exactly one path joins {count:,} of the pairs" in page
    assert f"In {count - 2:,} of them it is a single edge, which leaves 2 to compare" in page


def test_write_report_rejects_bad_path_and_missing_extra(evaluation, tmp_path, monkeypatch):
    with pytest.raises(AgcnError, match="Cannot write"):
        write_report(evaluation, tmp_path)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(AgcnError, match=r"\[train\]"):
        write_report(evaluation, tmp_path / "report.html")
