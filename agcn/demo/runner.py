"""`agcn demo`: generate a shop, train and load it, serve it, and send it simulated traffic."""

import json
import multiprocessing
import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path

import agcn
from agcn.demo.dataset import CONFIG, Shop
from agcn.demo.traffic import simulate_traffic
from agcn.store_access import open_loaded_store
from agcn_core.config.loader import load_config
from agcn_core.errors import AgcnError
from agcn_core.model.directory import MANIFEST_FILE
from agcn_core.timestamps import DAY, get_wall_time
from agcn_core.warmup import compile_kernels
from agcn_service.http import server
from agcn_service.http.auth import API_KEY_VARIABLE, AccessPolicy

_HOLDOUT_DAYS = 3  # So that `agcn evaluate` has later clicks to test on.
_VISIT_COUNT = 1200
_NEW_LISTING = {"title": "Red kite, handmade", "section": "kite", "price": 19.5}


def run_demo(config_file: Path, port: int) -> None:
    """Run the demo until it is interrupted. A second run reuses the shop, its models and its results.

    Args:
        config_file: The path of the demo's `agcn.yaml`. All other files go into its directory.
        port: The port to listen on, at 127.0.0.1.

    Raises:
        AgcnError: If that directory holds other files.
    """
    with server.bind_listener("127.0.0.1", port) as listener:
        _ensure_shop_exists(config_file)
        visit_count = 0 if (config_file.parent / "models/similar").exists() else _VISIT_COUNT
        models_directory = config_file.parent / "models"
        untrained = [name for name in ("feed", "similar") if not (models_directory / name / MANIFEST_FILE).exists()]
        if untrained:
            _train_models(config_file, untrained)
        on_ready = partial(
            _run_traffic_and_print_examples, server.format_listener_url(listener), config_file, visit_count
        )
        with open_loaded_store(config_file) as (config, url):
            server.serve(config, url, listener, worker_count=1, log_requests=False, on_ready=on_ready)


def _train_models(config_file: Path, scenarios: list[str]) -> None:
    context = multiprocessing.get_context("spawn")
    warmup_process = context.Process(target=_prepare_to_serve, args=(config_file,), daemon=True)
    warmup_process.start()
    generated_at_ms = int(1000 * (config_file.parent / "clicks.csv").stat().st_mtime)
    for scenario in scenarios:
        print(f"Training {scenario}.", flush=True)
        agcn.train(scenario, config=config_file, until=generated_at_ms - _HOLDOUT_DAYS * DAY)
    warmup_process.join()


def _prepare_to_serve(config_file: Path) -> None:
    """Load the store and compile the kernels, which take as long as training. Serving reports any failure."""
    with suppress(AgcnError, KeyboardInterrupt), open_loaded_store(config_file):
        compile_kernels(includes_subgraph_sampler=False)


def _ensure_shop_exists(config_file: Path) -> None:
    """Generate the shop's files, unless `config_file` is the demo's configuration already."""
    if config_file.exists() and config_file.read_text(encoding="utf-8").startswith(CONFIG.partition("\n")[0]):
        return
    if config_file.parent.exists() and any(config_file.parent.iterdir()):
        raise AgcnError(
            f"{config_file.parent} holds other files; pass an empty directory, with --config DIRECTORY/agcn.yaml."
        )
    print(f"Generating a shop in {config_file.parent}.", flush=True)
    config_file.parent.mkdir(parents=True, exist_ok=True)
    Shop().write_files(config_file.parent, get_wall_time())
    config_file.write_text(CONFIG, encoding="utf-8")


def _run_traffic_and_print_examples(service_url: str, config_file: Path, visit_count: int) -> None:
    """Send the simulated traffic, and print example commands."""
    api_key = AccessPolicy().keys.get(API_KEY_VARIABLE, b"").decode() or None
    simulate_traffic(service_url, Shop(), visit_count, api_key)
    header = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if api_key else ""
    fields = [*load_config(config_file).nodes["item"].attributes]  # A shop of version 0.1.0 has no titles.
    listing = {name: value for name, value in _NEW_LISTING.items() if name in fields}
    feed = {"scenario": "feed", "source": "u1", "bucket": "agcn", "fields": fields, "top_k": 4}
    example_requests = [
        ("Rank your own candidates", "rerank", feed | {"candidates": ["i1", "i2", "i3", "i4"]}),
        ("Recommend under rules", "recommend", feed | {"filter": {"price": {"max": 30}}, "max_per": {"section": 1}}),
        ("List a new item", "nodes", {"nodes": [{"type": "item", "id": "new-1", "attributes": listing}]}),
        ("Give a quarter of the page to new items", "recommend", feed | {"explore": 0.25}),
        ("Send a click", "events", {"events": [{"edge": "click", "source": "u1", "target": "i2"}]}),
    ]
    lines = []
    for title, name, body in example_requests:
        lines += [f"# {title}", f"curl {service_url}/v1/{name}{header} --json {shlex.quote(json.dumps(body))}"]
    lines.append("# Read the evidence")
    lines += [
        f"agcn {command} --config {shlex.quote(str(config_file))}"
        for command in ("experiment simulated-feed", "evaluate feed", "models feed")
    ]
    print(f"\nThe shop is open, and simulated shoppers have visited it. The console is at {service_url}/. Try:\n")
    print(*(f"  {line}" for line in lines), "\nCtrl-C stops it.", sep="\n", flush=True)
