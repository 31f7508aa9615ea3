"""Store operations of maximum size, for `test_command_limits.py` and `loadtest/command_latency.py`."""

import asyncio
import uuid

import numpy as np

from agcn_core.config.base import MAX_ATTRIBUTES, MAX_TEXT_LENGTH
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.timestamps import get_wall_time
from agcn_service.schemas import MAX_EVENTS
from agcn_service.store.log.entries import Event, NodeUpdate
from agcn_service.store.log.streams import PendingEntry
from support.store_project import StoreProject, make_click

HUB_COUNT = 250  # Items whose records are at the cap.
EXTRA_ATTRIBUTES = [f"extra{index}" for index in range(MAX_ATTRIBUTES - 2)]


def create_workload_project(directory, url, neighbour_count, partitions=1):
    """Create files in which the user "heavy" has clicked `neighbour_count` items, and each item at the cap."""
    events = [make_click("heavy", f"i{index}", index) for index in range(neighbour_count)]
    project = StoreProject(directory, url, events, cap=1024, partitions=partitions, log_entries=MAX_EVENTS)
    with (directory / "click.csv").open("a") as file:
        for hub in range(HUB_COUNT):
            file.writelines(f"fan{index},i{hub},{events[index].time},,,,\r\n" for index in range(1024))
    project.settings["nodes"]["item"]["attributes"] |= dict.fromkeys(EXTRA_ATTRIBUTES, "category")
    header = ",".join(["item,colour,size,gone", *EXTRA_ATTRIBUTES])
    (directory / "items.csv").write_text(f"{header}\na,green,3,false{',x' * len(EXTRA_ATTRIBUTES)}\n")
    return project


def build_long_text(index):
    return f"{index:05}".ljust(MAX_TEXT_LENGTH, "x")


async def run_store_operations(project, store):
    """Yield the name of each operation after it has run."""
    await store.add_events([make_click(str(uuid.uuid4()), f"i{index}", id=str(uuid.uuid4())) for index in range(500)])
    yield "500 events"
    await store.add_events([Event("trust", f"u{index}", f"v{index}", id=str(index)) for index in range(MAX_EVENTS)])
    yield "10,000 events"
    await store.add_events(
        [make_click(*[build_long_text(index)] * 2, 0, build_long_text(index)) for index in range(1000)]
    )
    yield "long events"
    await store.add_events([make_click(f"u{index}", f"i{index % 8}", index) for index in range(2400)])
    yield "record trims"
    await store.update_nodes([NodeUpdate("item", f"h{index}", hidden=True) for index in range(MAX_EVENTS)])
    yield "10,000 hides"
    for attributes in (dict.fromkeys(EXTRA_ATTRIBUTES, build_long_text(0)), dict.fromkeys(EXTRA_ATTRIBUTES, "short")):
        await store.update_nodes([NodeUpdate("item", f"w{index}", attributes) for index in range(150)])
    yield "node updates"
    keys = hash_node_ids("item", [f"i{index}" for index in range(MAX_EVENTS)])
    await asyncio.gather(store.read(keys), store.poll())
    await asyncio.gather(
        store.read_hidden_keys(),
        store.read_hidden_keys(keys),
        store.find_deleted(keys),
        store.read_labels(keys % 2**31),
    )
    yield "reads"
    owners = hash_node_ids("user", ["heavy", *(f"u{index}" for index in range(MAX_EVENTS - 1))]).tobytes()
    await store.impressions.append_entries([PendingEntry(owners, b"", bytes(39 * MAX_EVENTS))] * 3)
    await store.impressions.append_entries([PendingEntry(owners[:808], b"", bytes(5500))] * 200)
    await store.impressions.append([(index, b"%d" % get_wall_time()) for index in range(MAX_EVENTS + 2000)])
    assert len(await store.impressions.read_page(0)) == 1000
    yield "impressions"
    await store.delete_node("user", "heavy")
    await store.delete_node("item", "i0")
    await store.poll()
    yield "deletions"
    await store.maintain()
    yield "log trims"
    await asyncio.to_thread(project.load, force=True)
    yield "second load"
    assert np.all(await store.find_deleted(hash_node_ids("user", ["heavy"])))
