"""The console on a catalogue with long ids and titles, while its configuration and its store change."""

import random

import pytest
from playwright.sync_api import expect

from agcn.testing.redis_server import run_redis_server, wait_until
from agcn.testing.service_process import END, ServiceProcess, run_command, update_config
from support.browser import list_clipped_elements, open_monitored_page

ITEMS = [f"SKU-2024-{number:05}" for number in range(30)]
ITEM_WITH_SEPARATORS = "red, large boots"
BRANDS = ("Alpine", "Borealis", "Cirrus")
CONFIG = """
edges:
  click: {file: clicks.csv, source: {type: user, column: user}, target: {type: item, column: item}, time: time}
nodes:
  item: {file: items.csv, column: item, attributes: {title: text, brand: category, price: number}}
scenarios:
  feed: {task: u2i, model: popularity}
  similar: {task: i2i, model: jaccard}
"""


@pytest.fixture(scope="module")
def redis_server():
    with run_redis_server() as server:
        yield server


@pytest.fixture(scope="module")
def service(redis_server, tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("catalogue"), random.Random(0)
    clicks = [f"customer-{n % 40:06},{rng.choice(ITEMS)},{END // 1000 - 60 * n}" for n in range(240)]
    items = [f"{item},Waterproof walking boots {n},{BRANDS[n % 3]},{10 + n}" for n, item in enumerate(ITEMS)]
    (directory / "clicks.csv").write_text("\n".join(["user,item,time", *clicks]))
    (directory / "items.csv").write_text(
        "\n".join(["item,title,brand,price", *items, f'"{ITEM_WITH_SEPARATORS}",Boots,Alpine,5'])
    )
    (directory / "agcn.yaml").write_text(CONFIG)
    update_config(directory, store={"url": redis_server.url})
    result = run_command(directory, "load")
    assert result.returncode == 0, result.stderr
    with ServiceProcess(directory) as service:
        yield service


@pytest.fixture
def page(browser, service):
    with open_monitored_page(browser, service.url) as page:
        page.goto(service.url)
        expect(page.locator(".items li")).to_have_count(10)
        yield page


def submit_form(page, **fields):
    for name, text in fields.items():
        page.fill(f"#{name.replace('_', '-')}", text)
    with page.expect_response(lambda response: response.url.endswith(("recommend", "rerank"))):
        page.get_by_role("button", name="Rank", exact=True).click()
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")


def set_experiment(service, weight):
    """Set the weight of the second bucket, or remove the experiment if `weight` is None. Wait for the reload."""
    buckets = {
        "old": {"weight": 1 - (weight or 0), "model": "popularity"},
        "new": {"weight": weight, "model": "jaccard"},
    }
    experiments = weight and {"trial": {"scenario": "feed", "control": "old", "buckets": buckets}}
    reload_count = service.get_metric("agcn_reloads_total")
    update_config(service.directory, experiments=experiments)
    wait_until(lambda: service.get_metric("agcn_reloads_total") > reload_count)


@pytest.mark.parametrize("width", [360, 1024, 1280])
def test_ranking_shows_whole_ids_titles_and_history(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    expect(page.locator(".items li").first).to_contain_text("Waterproof walking boots")
    expect(page.locator(".items li").first).to_contain_text("brand:")
    expect(page.locator("#history li").first).to_contain_text("Waterproof walking boots")
    expect(page.locator(".node").last).to_contain_text("SKU-2024-000")
    assert list_clipped_elements(page) == []


@pytest.mark.parametrize("source", ["nobody", " customer-000001"])
def test_unknown_source_is_reported(page, source):
    submit_form(page, source=source)
    expect(page.locator("#history")).to_contain_text("is unknown")
    assert ("has a space" in page.inner_text("#history")) == source.startswith(" ")


@pytest.mark.parametrize("template", ["{} {}\n{}", " {},{} \n{}\n", '["{}", "{}", "{}"]'])
def test_pasted_candidates_are_split_into_ids(page, template):
    candidates = [ITEMS[0], "missing", ITEM_WITH_SEPARATORS]
    submit_form(page, candidates=template.format(*candidates))
    assert sorted(page.locator(".items bdi.id").all_text_contents()) == sorted(candidates)
    expect(page.locator(".items li", has_text="unknown id").locator("bdi.id")).to_have_text(["missing"])


def test_rules_apply_to_one_side_of_a_comparison(page):
    page.click("#rules summary")
    page.select_option("#filter-name", "brand")
    page.select_option("#compare", "plain")
    submit_form(page, filter_value="Cirrus")
    filtered, plain = (page.locator(".ranking").nth(index).locator("li").all_inner_texts() for index in (0, 1))
    assert {"Cirrus" in text for text in filtered} == {True}
    assert {"Cirrus" in text for text in plain} == {True, False}


def test_reload_keeps_scenario_and_source(page):
    page.select_option("#scenario", "similar")
    expect(page.locator(".model-name")).to_contain_text("jaccard")
    submit_form(page, source=ITEMS[7])
    page.reload()
    expect(page.locator("#history bdi.id").first).to_have_text(ITEMS[7])
    assert page.input_value("#scenario") == "similar"


def test_open_tab_follows_experiments_without_being_counted(page, service):
    def count_users():
        return sum(bucket["users"] for bucket in service.http.get("/v1/experiments/trial").json()["buckets"].values())

    set_experiment(service, 0.5)
    submit_form(page, source="customer-000001")
    expect(page.locator(".model-name")).to_contain_text("bucket")
    service.post("recommend", scenario="feed", source="customer-000002")
    wait_until(count_users)
    assert count_users() == 1
    set_experiment(service, 0.75)
    service.post("recommend", scenario="feed", source="customer-000003")
    expect(page.locator(".experiment")).to_contain_text("Earlier phase")
    page.select_option("#ranker", "bucket:new")
    set_experiment(service, None)
    submit_form(page)
    expect(page.locator(".model-name")).to_have_text("by popularity")


def test_store_outage_keeps_the_form_and_its_error_clears(page, service, redis_server):
    set_experiment(service, 0.25)
    redis_server.kill()
    page.reload()
    expect(page.locator("#problem")).to_be_visible()
    expect(page.locator("#request-form")).to_be_visible()
    redis_server.start()
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator(".items li")).to_have_count(10)


def test_api_reference_needs_no_other_host(page, service):
    page.goto(f"{service.url}/docs")
    expect(page.locator(".opblock-summary-path", has_text="/v1/recommend")).to_be_visible()
