"""The peer for speed: SEAL as it is usually run, with a SciPy subgraph for each pair and PyTorch Geometric.

It does less work than the service: one thread in one process, with no HTTP, no Redis and no edge attributes. It samples
20 neighbours of each endpoint, labels nodes by their two distances, and runs a GCN of two layers of width 32.
Usage: pyg_peer.py DATA_DIR prints the median milliseconds for one source and 100 candidates of the Globo graph.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool

FANOUT = 20
WIDTH = 32
REQUEST_COUNT = 60


def extract_subgraph(graph: sparse.csr_matrix, endpoints: tuple[int, int], rng: np.random.Generator) -> Data:
    rows = (graph.indices[graph.indptr[endpoint] : graph.indptr[endpoint + 1]] for endpoint in endpoints)
    neighbours = [
        node for row in rows for node in (row if len(row) <= FANOUT else rng.choice(row, FANOUT, replace=False))
    ]
    nodes = list(dict.fromkeys([*endpoints, *neighbours]))
    adjacency = graph[nodes][:, nodes]
    distances = shortest_path(adjacency, directed=False, unweighted=True, indices=[0, 1])
    source_distance, target_distance = np.nan_to_num(distances, posinf=9)
    # SEAL's double-radius node labelling.
    quotient, remainder = np.divmod(source_distance + target_distance, 2)
    labels = np.minimum(1 + np.minimum(source_distance, target_distance) + quotient * (quotient + remainder - 1), 99)
    edges = torch.tensor(np.stack(adjacency.nonzero())).long()
    return Data(z=torch.tensor(labels).long(), edge_index=edges, num_nodes=len(nodes))


def measure_median_ms(data_directory: Path) -> float:
    torch.set_num_threads(1)
    clicks = pq.read_table(data_directory / "globo/clicks.parquet")
    rng = np.random.default_rng(11)
    users = clicks["user_id"].to_numpy()
    items = clicks["click_article_id"].to_numpy() + users.max() + 1
    graph = sparse.csr_matrix((np.ones(2 * len(users), np.int8), (np.r_[users, items], np.r_[items, users])))
    embedding = torch.nn.Embedding(100, WIDTH)
    head = torch.nn.Linear(WIDTH, 1)
    layers = [GCNConv(WIDTH, WIDTH), GCNConv(WIDTH, WIDTH)]
    durations = []
    for user in rng.choice(np.unique(users[-60_000:]), REQUEST_COUNT, replace=False).tolist():
        candidates = list(dict.fromkeys(rng.choice(items[-60_000:], 1000).tolist()))[:100]
        started = time.perf_counter()
        batch = Batch.from_data_list([extract_subgraph(graph, (user, item), rng) for item in candidates])
        with torch.inference_mode():
            states = embedding(batch.z)
            for layer in layers:
                states = layer(states, batch.edge_index).relu()
            head(global_mean_pool(states, batch.batch))
        durations.append(time.perf_counter() - started)
    return 1000 * float(np.median(durations))


if __name__ == "__main__":
    print(f"{measure_median_ms(Path(sys.argv[1])):.1f}")
