"""Simulated users, who send requests and clicks to the demo's HTTP API."""

import random

from agcn.client import Client, Event
from agcn.demo.dataset import Shop

_CANDIDATE_COUNT = 100
_TOP_K = 5
_EVENT_BATCH_SIZE = 50


def simulate_traffic(url: str, shop: Shop, visit_count: int, api_key: str | None) -> None:
    """Rerank random candidates for random users, and post their simulated clicks on the top items.

    Args:
        url: The service's base URL.
        shop: Supplies the users, the items and the click probabilities.
        visit_count: The number of rerank requests.
        api_key: The bearer token, if the service requires one.

    Raises:
        ServiceError: If a request fails.
    """
    rng = random.Random(0)
    clicks: list[Event] = []
    with Client(url, api_key) as client:
        for visit in range(1, visit_count + 1):
            user = rng.choice(shop.users)
            candidates = rng.sample(shop.items, min(_CANDIDATE_COUNT, len(shop.items)))
            response = client.rerank("feed", user, candidates, top_k=_TOP_K)
            clicks += [
                Event(edge="click", source=user, target=item.id, request_id=response.request_id)
                for item in response.items
                if rng.random() < shop.get_click_probability(user, item.id)
            ]
            if clicks and (len(clicks) >= _EVENT_BATCH_SIZE or visit == visit_count):
                client.send_events(clicks)
                clicks = []
