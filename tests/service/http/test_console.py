"""The console, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from agcn.demo.dataset import CONFIG
from agcn.testing.service_process import END, ServiceProcess, update_config
from agcn_core.timestamps import MINUTE
from support.browser import list_clipped_elements, open_monitored_page

API_KEY = "open sesame"
SOURCE_USER = "<script>alert(1)</script>"
NEIGHBOUR_USER = '"><img src=x onerror=alert(1)>'
SHARED_ITEM = "a&amp;b, c"
CANDIDATE_ITEM = "</button><h1>模型"
QUERY = "<i>${red}</i>  boots"


@pytest.fixture(scope="module")
def console_service(trained_shop, tmp_path_factory):
    """The shop with API keys, its experiment, and a path from SOURCE_USER to CANDIDATE_ITEM with markup in its ids."""
    directory = shutil.copytree(trained_shop, tmp_path_factory.mktemp("console") / "shop")
    (directory / "agcn.yaml").write_text(CONFIG)
    update_config(directory, store={"cap": 32}, scenarios={"feed": {"budget_ms": 20_000}})
    update_config(directory, nodes={"item": {"attributes": {"title": None}}})
    with ServiceProcess(directory, env={"AGCN_API_KEY": API_KEY, "AGCN_READ_KEY": "reader"}) as service:
        service.http.headers["Authorization"] = f"Bearer {API_KEY}"
        clicks = [
            (SOURCE_USER, SHARED_ITEM, "other"),
            (NEIGHBOUR_USER, SHARED_ITEM, QUERY),
            (NEIGHBOUR_USER, CANDIDATE_ITEM, QUERY),
        ]
        events = [
            {"edge": "click", "source": user, "target": item, "time": END - MINUTE, "attributes": {"query": query}}
            for user, item, query in clicks
        ]
        service.post("events", events=events)
        yield service


@pytest.fixture
def page(browser, console_service):
    with open_monitored_page(browser, console_service.url) as page:
        page.goto(console_service.url)
        yield page


def sign_in(page, key=API_KEY):
    page.fill("#key", key)
    page.press("#key", "Enter")


def submit_ranking(page, source, *candidates):
    expect(page.locator(".items li")).to_have_count(10)  # The page first ranks for an example source.
    page.fill("#source", source)
    page.fill("#candidates", "\n".join(candidates))
    page.get_by_role("button", name="Rank", exact=True).click()


def test_sign_in_accepts_only_the_main_key(page):
    messages = {"wrong": "That key is not valid.", "reader": "This needs AGCN_API_KEY"}
    for key, message in (messages | {"open \u2019sesame": "That key is not valid."}).items():
        sign_in(page, key)
        expect(page.locator("#problem")).to_contain_text(message)
        expect(page.locator("#request-form")).to_be_hidden()
    sign_in(page)
    expect(page.locator("#request-form")).to_be_visible()
    page.reload()
    expect(page.locator("#result")).to_be_visible()
    expect(page.locator("#sign-in")).to_be_hidden()


@pytest.mark.parametrize("scenario", ["feed", "similar", "friends"])
def test_select_scenario_shows_ranking_timings_and_paths(page, console_service, scenario):
    sign_in(page)
    page.select_option("#scenario", scenario)
    expect(page.locator(".model-name")).to_contain_text({"friends": "adamic-adar"}.get(scenario, f"{scenario}@"))
    if scenario == "feed":
        page.select_option("#ranker", "bucket:agcn")
        expect(page.locator(".model-name")).to_contain_text("bucket agcn")
    bucket = "agcn" if scenario == "feed" else None
    body = {"scenario": scenario, "source": page.input_value("#source"), "bucket": bucket, "budget_ms": 20_000}
    items = console_service.post("recommend", **body, explain=True)["items"]
    expect(page.locator(".items bdi.id")).to_have_text([item["id"] for item in items])
    expect(page.locator(".legend")).to_contain_text("sample")
    page.locator(".items button").nth(1).click()
    nodes = [node["id"] for path in items[1]["explanation"]["paths"] for node in path["nodes"]]
    assert nodes
    expect(page.locator(".node bdi")).to_have_text(nodes)
    history = items[1]["explanation"]["history"] or []
    expect(page.locator(".history-shares bdi")).to_have_text(
        [node["id"] for node in history[:5] if node["share"] >= 0.01]
    )
    assert bool(history) == (scenario == "feed")


def test_render_treats_markup_in_ids_and_values_as_text(page):
    sign_in(page)
    submit_ranking(page, SOURCE_USER, CANDIDATE_ITEM)
    expect(page.locator(".items bdi.id")).to_have_text([CANDIDATE_ITEM])
    assert page.locator(".node bdi").all_text_contents() == [SOURCE_USER, SHARED_ITEM, NEIGHBOUR_USER, CANDIDATE_ITEM]
    assert page.locator(".shared bdi").all_text_contents() == [QUERY, "2024-02-29"]


def test_error_response_replaces_previous_result(page):
    sign_in(page)
    submit_ranking(page, "u" * 2000)
    expect(page.locator("#problem")).to_contain_text("source")
    expect(page.locator("#result")).to_be_hidden()


def test_console_request_is_not_counted_in_experiment(page, console_service):
    sign_in(page)
    with page.expect_response("**/v1/recommend") as response_info:
        page.locator("#examples button").last.click()
    assert response_info.value.ok
    report = console_service.http.get("/v1/experiments/simulated-feed").json()
    assert [bucket["users"] for bucket in report["buckets"].values()] == [0, 0]
    expect(page.locator(".experiment .headings")).to_contain_text("Impressions")


@pytest.mark.parametrize("width", [360, 1024, 1280])
def test_comparison_of_a_version_and_a_bucket_fits_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    sign_in(page)
    page.select_option("#compare", "bucket:current")
    expect(page.locator(".model-name")).to_have_text([re.compile("feed@"), "by passthrough, bucket current"])
    assert list_clipped_elements(page) == []


def test_experiment_card_draws_lift_with_interval(page, console_service):
    report = console_service.http.get("/v1/experiments/simulated-feed").json()
    report["buckets"]["agcn"]["lift"] = {"value": 0.2, "low": 0.1, "high": 0.4}
    page.route("**/v1/experiments/*", lambda route: route.fulfill(json=report))
    sign_in(page)
    expect(page.locator(".experiment")).to_contain_text("+20% (+10% to +40%)")
    zero, interval = (page.locator(selector).last.bounding_box() for selector in (".zero", ".interval.better"))
    expect(page.locator(".ticks").last).to_contain_text("+40%")
    assert (interval["x"] - zero["x"]) / interval["width"] == pytest.approx(0.1 / 0.3, abs=0.01)


def test_content_security_policy_forbids_other_hosts_and_inline_code(console_service):
    policy = console_service.http.get("/").headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'")
    assert not any(token in policy for token in ("unsafe", "http", "*"))
