"""A synthetic shop, in which the attributes on the edges are informative.

Each user has a few interests, and searches for them. Each item matches several queries, so a click alone does not
identify the user's interest, and its query does.
"""

import csv
from pathlib import Path

import numpy as np

from agcn_core.timestamps import DAY, MINUTE, format_time

_PRODUCTS = ["boots", "lamp", "tent", "kettle", "rug", "bike", "scarf", "drill", "chair", "watch", "wok", "kite"]
_ADJECTIVES = ["cheap", "red", "small", "vintage", "travel", "wooden", "kids", "large"]
_STYLES = ["classic", "compact", "deluxe", "handmade", "outdoor", "plain", "recycled"]
DAYS = 28

CONFIG = """\
# A generated shop. Its shoppers, and so the results of its experiment, are simulated.
edges:
  click:
    file: clicks.csv
    source: {type: user, column: user}
    target: {type: item, column: item}
    time: time
    attributes: {query: category, session: category, device: category}
nodes:
  item:
    file: items.csv
    column: item
    attributes: {title: text, section: category, price: number}
scenarios:
  feed: {task: u2i, model: models/feed, context: [query], training: {samples: 50000}}
  similar: {task: i2i, model: models/similar, training: {samples: 20000}}
  friends: {task: u2u, model: adamic-adar}
experiments:
  simulated-feed:
    scenario: feed
    control: current
    buckets:
      current: {weight: 0.5, model: passthrough}
      agcn: {weight: 0.5, model: models/feed}
"""


class Shop:
    """The users, items and click probabilities of a synthetic shop, which `seed` determines."""

    def __init__(self, seed: int = 0, users: int = 1500, items: int = 400) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self.users = [f"u{n}" for n in range(1, users + 1)]
        self.items = [f"i{n}" for n in range(1, items + 1)]
        self.queries = [f"{adjective} {product}" for product in _PRODUCTS for adjective in _ADJECTIVES]
        self._user_queries = rng.integers(len(self.queries), size=(users, 2))
        self._item_queries = rng.integers(len(self.queries), size=(items, 4))
        popularity = rng.lognormal(0, 0.7, items)
        # [queries, items]: whether the item matches the query.
        is_match = (self._item_queries == np.arange(len(self.queries))[:, None, None]).any(axis=2)
        # [queries, items]: the probability that a user with that interest clicks the item when it is shown.
        self._click_probabilities = np.minimum(0.9, popularity * np.where(is_match, 0.35, 0.003))

    def get_click_probability(self, user: str, item: str) -> float:
        """Return the probability that `user` clicks `item` when it is shown."""
        return float(self._click_probabilities[self._user_queries[int(user[1:]) - 1], int(item[1:]) - 1].max())

    def write_files(self, output_directory: Path, end: int) -> None:
        """Write items.csv, and clicks.csv for the DAYS days before the timestamp `end`, to `output_directory`."""
        sections = [_PRODUCTS[query // len(_ADJECTIVES)] for query in self._item_queries[:, 0]]
        prices = self._rng.lognormal(3, 0.8, len(self.items)).round(2).tolist()
        titles = [
            f"{self.queries[first].capitalize()}, {_STYLES[second % len(_STYLES)]}"
            for first, second in self._item_queries[:, :2].tolist()
        ]
        items = zip(self.items, sections, prices, titles, strict=True)
        _write_csv(output_directory / "items.csv", [("item", "section", "price", "title"), *items])
        clicks = self._generate_clicks(end)
        _write_csv(output_directory / "clicks.csv", [("time", "user", "item", "query", "session", "device"), *clicks])

    def _generate_clicks(self, end: int) -> list[tuple[object, ...]]:
        rng = self._rng
        clicks: list[tuple[object, ...]] = []
        activity = rng.lognormal(0, 0.6, len(self.users))
        for session, user in enumerate(rng.choice(len(self.users), 6 * len(self.users), p=activity / activity.sum())):
            query = rng.choice(self._user_queries[user])
            time = end - 30 * MINUTE - int(rng.integers(DAYS * DAY))
            weights = self._click_probabilities[query] / self._click_probabilities[query].sum()
            device = ("phone", "laptop")[user % 2]
            for item in rng.choice(len(self.items), rng.integers(1, 5), replace=False, p=weights):
                time += int(rng.integers(MINUTE // 4, 5 * MINUTE))
                clicks.append(
                    (format_time(time), self.users[user], self.items[item], self.queries[query], f"s{session}", device)
                )
        return sorted(clicks, key=lambda click: str(click[0]))


def _write_csv(file: Path, rows: list[tuple[object, ...]]) -> None:
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)
