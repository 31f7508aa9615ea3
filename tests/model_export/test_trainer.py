import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pytest
from sklearn.metrics import roc_auc_score

import agcn
from agcn import AgcnError
from agcn.testing.service_process import END, update_config
from agcn_core.config.loader import load_config
from agcn_core.tables.writer import write_table
from agcn_core.timestamps import DAY, HOUR
from agcn_export import onnx_export
from agcn_export.checkpoint import Checkpoint
from support.training_config import build_config


def compute_held_out_auc(config, pairs, **options):
    split_index = len(pairs) * 3 // 4
    agcn.train("s", config=config, pairs=pairs[:split_index], **options)
    return roc_auc_score(pairs["label"][split_index:], agcn.score("s", pairs[split_index:], config=config)["score"])


def build_shared_value_dataset(count=2000):
    """Return a log and pairs. Each pair of users shares one item, and is linked if both edges have one unique value."""
    label = np.random.default_rng(0).random(count) < 0.5
    first, second = [f"a{n}" for n in range(count)], [f"b{n}" for n in range(count)]
    queries = [f"q{n}" for n in range(count)] + [f"{'q' if linked else 'r'}{n}" for n, linked in enumerate(label)]
    log = {"user": first + second, "item": [*range(count)] * 2, "query": queries}
    return log, {"source": first, "target": second, "label": label}


@pytest.mark.parametrize(
    ("variant", "hops", "is_learnable"),
    [
        ("pooled", 2, True),
        ("history", 1, True),
        ("path-only", 1, True),
        ("concat", 1, False),
    ],
)
def test_path_unit_learns_rare_shared_value(tmp_path, variant, hops, is_learnable):
    log, pairs = build_shared_value_dataset()
    config = build_config(tmp_path, log, "u2u", {"query": "category"}, sampler={"hops": hops})
    auc = compute_held_out_auc(config, pa.table(pairs), variant=variant)
    assert auc > 0.95 if is_learnable else auc < 0.58


@pytest.mark.usefixtures("quick_export")
def test_training_on_shuffled_labels_gives_chance_auc(tmp_path):
    log, pairs = build_shared_value_dataset()
    pairs["label"] = np.random.default_rng(1).permutation(pairs["label"])
    config = build_config(tmp_path, log, "u2u", {"query": "category"})
    assert compute_held_out_auc(config, pa.table(pairs)) == pytest.approx(0.5, abs=0.07)


@pytest.mark.usefixtures("quick_export")
def test_training_reads_node_attributes_as_of_pair_time(tmp_path):
    # An item is a positive while it is cheap, and every price flips afterwards.
    rng = np.random.default_rng(0)
    items = [f"i{n}" for n in range(1200)]
    cheap = rng.random(len(items)) < 0.5
    prices = {
        "item": items * 2,
        "price": np.where(np.r_[cheap, ~cheap], 1.0, 50.0),
        "since": np.repeat([END - DAY, END + DAY], len(items)),
    }
    write_table(pa.table(prices), tmp_path / "items.parquet")
    nodes = {"item": {"file": "items.parquet", "column": "item", "time": "since", "attributes": {"price": "number"}}}
    config = build_config(tmp_path, {"user": ["u"], "item": ["x"], "time": [END - 2 * DAY]}, nodes=nodes)
    pairs = {"source": ["u"] * len(items), "target": items, "label": cheap, "at": END + np.arange(len(items))}
    assert compute_held_out_auc(config, pa.table(pairs)) > 0.99
    later = agcn.score("s", pa.table(pairs | {"at": pairs["at"] + 2 * DAY}), config=config)
    assert roc_auc_score(cheap, later["score"]) < 0.01
    # Every trained item has a price. One without a price must not be taken for a cheap one.
    unknown = agcn.score("s", pa.table({"source": ["u"], "target": ["unknown_item"], "at": [END]}), config=config)
    assert unknown["score"][0].as_py() == pytest.approx(0.5, abs=0.25)


@pytest.mark.parametrize("task", ["u2i", "i2i"])
@pytest.mark.usefixtures("quick_export")
def test_training_without_timestamps_generalises_beyond_own_edges(tmp_path, task):
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(600), 6)
    config = build_config(
        tmp_path,
        {"user": users, "item": users % 10 + 10 * rng.integers(30, size=len(users))},
        task,
        training={"epochs": 2},
    )
    agcn.train("s", config=config)
    source, target = rng.integers(300, size=(2, 3000))
    source, target = source[source != target], target[source != target]
    scored = agcn.score("s", pa.table({"source": source, "target": target}), config=config)
    assert roc_auc_score(source % 10 == target % 10, scored["score"]) > 0.95


@pytest.mark.parametrize("variant", ["history", "pooled"])
@pytest.mark.usefixtures("quick_export")
def test_model_ranks_unknown_and_inactive_items_below_trending(tmp_path, variant):
    # News: a new item every ten hours, each clicked for two days.
    rng = np.random.default_rng(0)
    hours = np.sort(np.random.default_rng(1).uniform(0, 1000, 5000))
    items = ((hours - rng.uniform(0, 48, len(hours))) // 10).astype(int)
    log = {"user": rng.integers(2000, size=len(hours)), "item": items, "time": END + (hours * HOUR).astype(int)}
    config = build_config(tmp_path, log, training={"epochs": 2})
    agcn.train("s", config=config, variant=variant)
    for source in ("7", "unknown_user"):
        pairs = pa.table({"source": [source] * 5, "target": ["97", "98", "3", "50", "unknown_item"]})
        scores = agcn.score("s", pairs, config=config)["score"].to_numpy()
        assert scores[:2].min() > 3 * scores[2:].max() > 0


def test_model_of_a_fixed_catalogue_ranks_an_unknown_item_below_trending_for_every_user(trained_shop):
    clicked_items = pyarrow.csv.read_csv(trained_shop / "clicks.csv")["item"].to_pylist()
    targets = ["unknown_item", *(item for item, _ in Counter(clicked_items[-1500:]).most_common(5))]
    users = [f"u{number}" for number in range(1, 501)]
    pairs = pa.table({"source": np.repeat(users, len(targets)), "target": targets * len(users)})
    scores = agcn.score("feed", pairs, config=trained_shop / "agcn.yaml")["score"].to_numpy().reshape(len(users), -1)
    assert (scores[:, 0] < scores[:, 1:].min(axis=1)).all()


@pytest.mark.parametrize(("basket_size", "epoch_count"), [(1, 4), (5, 2)])
@pytest.mark.usefixtures("quick_export")
def test_scores_are_probabilities_of_the_next_item(tmp_path, basket_size, epoch_count):
    # Each user draws 80% of their items from one of two halves of the catalogue, within which popularity follows Zipf.
    rng = np.random.default_rng(0)
    user_count, item_count, basket_count = 500, 60, 20_000 // basket_size
    popularity = 1 / (np.arange(item_count) // 2 + 1)
    probabilities = np.array([popularity * np.where(np.arange(item_count) % 2 == half, 4, 1) for half in (0, 1)])
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    users = np.repeat(rng.integers(user_count, size=basket_count), basket_size)
    items = np.where(users % 2, *(rng.choice(item_count, len(users), p=probabilities[half]) for half in (1, 0)))
    times = np.repeat(END - rng.integers(30 * DAY, size=basket_count), basket_size)
    log = {"user": users, "item": items, "time": times}
    config = build_config(tmp_path, log, training={"epochs": epoch_count}, sampler={"history": 12})
    agcn.train("s", config=config)
    sources, targets = np.divmod(np.arange(100 * item_count), item_count)
    pairs = pa.table({"source": sources, "target": targets, "at": np.full(len(sources), END)})
    scores = agcn.score("s", pairs, config=config)["score"].to_numpy()
    assert scores.reshape(-1, item_count).sum(axis=1).mean() == pytest.approx(1, abs=0.15)
    for indices in np.array_split(np.argsort(scores), 4):
        expected = probabilities[sources[indices] % 2, targets[indices]].mean()
        assert scores[indices].mean() == pytest.approx(expected, rel=0.3)
    unknown_pairs = pa.table({"source": np.arange(100), "target": ["unknown_item"] * 100, "at": [END] * 100})
    assert max(agcn.score("s", unknown_pairs, config=config)["score"].to_numpy()) < scores.min()


def test_default_variant_and_history_length_are_stored_resolved(trained_shop):
    for scenario in ("feed", "similar"):
        manifest = read_manifest_json(trained_shop / "models" / scenario)
        assert (manifest["format"], manifest["network"]["variant"]) == (2, "history")
        assert manifest["sampler"]["settings"]["history"] in (16, 32)


def test_train_rejects_history_beyond_the_subgraph_sampler_limit(shop):
    config = update_config(shop, scenarios={"feed": {"sampler": {"history": 100}}})
    with pytest.raises(AgcnError, match="is 100, and pooled reads at most 63"):
        agcn.train("feed", config=config, variant="pooled")


def read_manifest_json(directory):
    return json.loads(Path(directory, "model.json").read_text())


def test_train_is_deterministic_and_keeps_earlier_versions(shop, request):
    config = update_config(shop, scenarios={"feed": {"training": {"samples": 300}}})
    options, model_directory = {"config": config, "seed": 3, "force": True}, shop / "models/feed"
    first = read_manifest_json(agcn.train("feed", **options))
    assert read_manifest_json(agcn.export(model_directory / "checkpoint.safetensors", shop / "again")) == first
    assert read_manifest_json(agcn.train("feed", **options))["digests"] == first["digests"]
    request.getfixturevalue("quick_export")
    assert read_manifest_json(agcn.train("feed", **options | {"seed": 4}))["curve"] != first["curve"]
    assert read_manifest_json(model_directory / "versions/2") == first
    assert sorted(path.name for path in model_directory.parent.iterdir()) == ["feed", "similar"]


@pytest.mark.usefixtures("quick_export")
def test_train_stops_early_on_random_labels(tmp_path):
    rng = np.random.default_rng(0)
    log = {"user": rng.integers(300, size=3000), "item": rng.integers(300, size=3000)}
    pairs = pa.table(
        {"source": rng.integers(300, size=600), "target": rng.integers(300, size=600), "label": rng.random(600) < 0.5}
    )
    config = build_config(tmp_path, log, training={"epochs": 60})
    assert len(read_manifest_json(agcn.train("s", config=config, pairs=pairs))["curve"]) < 10


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": None}, 'needs a "label" column'),
        ({"at": None}, 'need an "at" column'),
        ({"label": [1] * 60}, "Every label is 1"),
        ({"source": ["u1"] * 10 + [None] * 50}, "at least 50 labelled pairs"),
    ],
)
def test_train_rejects_unusable_pairs(shop, columns, message):
    pairs = {"source": ["u1"] * 60, "target": ["i1"] * 60, "label": [0, 1] * 30, "at": [END] * 60} | columns
    original_manifest = read_manifest_json(shop / "models/feed")
    with pytest.raises(AgcnError, match=message):
        agcn.train(
            "feed",
            config=shop / "agcn.yaml",
            pairs=pa.table({name: values for name, values in pairs.items() if values}),
        )
    assert read_manifest_json(shop / "models/feed") == original_manifest


def test_train_does_not_replace_directory_with_other_files(shop):
    with pytest.raises(AgcnError, match="is not a model directory"):
        agcn.train("feed", config=shop / "agcn.yaml", output=shop)


def test_export_rejects_network_that_differs_from_torch(shop, monkeypatch):
    model_directory = shop / "models/feed"
    checkpoint = Checkpoint.load(model_directory / "checkpoint.safetensors")
    original_manifest = read_manifest_json(model_directory)
    checkpoint.network.last.bias.data += 2e-4
    monkeypatch.setattr(onnx_export, "convert_to_onnx", lambda _: (model_directory / "model.onnx").read_bytes())
    with pytest.raises(AgcnError, match=r"not published.*differs from torch"):
        onnx_export.export_model(checkpoint, model_directory)
    assert read_manifest_json(model_directory) == original_manifest


def test_loading_never_executes_pickle(shop):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (shop / "ran",)

    (shop / "weights.pt").write_bytes(pickle.dumps(TouchOnUnpickle()))
    with pytest.raises(AgcnError, match="is not a checkpoint"):
        agcn.export(shop / "weights.pt", shop / "out")
    model_directory = shop / "models/feed"
    np.savez(model_directory / "vocabulary.npz", values=np.array([TouchOnUnpickle()]), items=[], vectors=[])
    digests = read_manifest_json(model_directory)["digests"] | {
        "vocabulary.npz": onnx_export.compute_digest((model_directory / "vocabulary.npz").read_bytes())
    }
    (model_directory / "model.json").write_text(json.dumps(read_manifest_json(model_directory) | {"digests": digests}))
    with pytest.raises(AgcnError, match="cannot be loaded"):
        agcn.score("feed", pa.table({"source": ["u1"], "target": ["i1"]}), config=shop / "agcn.yaml")
    assert not (shop / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edges": {"click": {"attributes": {"device": None}}}}, 'it has the edge attribute "device"'),
        ({"nodes": {"item": {"attributes": {"price": "category"}}}}, '"price" as a number'),
        ({"scenarios": {"feed": {"model": "models/similar"}}}, "trained for i2i"),
        ({"store": {"cap": 8}}, "store.cap keeps 8"),
    ],
)
def test_score_reports_cause_of_model_incompatibility(shop, change, message):
    with pytest.raises(AgcnError, match=message):
        agcn.score(
            "feed", pa.table({"source": ["u1"], "target": ["i1"]}), config=load_config(update_config(shop, **change))
        )


def test_score_rejects_later_model_format(shop):
    (shop / "models/feed/model.json").write_text(json.dumps(read_manifest_json(shop / "models/feed") | {"format": 3}))
    with pytest.raises(AgcnError, match="has format 3"):
        agcn.score("feed", pa.table({"source": ["u1"], "target": ["i1"]}), config=shop / "agcn.yaml")


def test_exported_network_contains_no_local_paths(trained_shop):
    content = (trained_shop / "models/feed/model.onnx").read_bytes()
    onnx.checker.check_model(content)
    assert b".py" not in content
