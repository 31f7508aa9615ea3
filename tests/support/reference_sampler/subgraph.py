"""The enclosing subgraph of a Neighbourhood."""


class Subgraph:
    def __init__(self, pair):
        self._pair = pair
        settings = pair.spec.settings
        self._fanout = settings.fanout or 2
        self.node_capacity = 2 + 2 * self._fanout + (2 * self._fanout**2 if settings.hops == 2 else 0)
        one_hop_capacity = 2 * self.node_capacity - 3 if pair.has_3_hop_paths else 2 * self._fanout + 1
        self.edge_capacity = 3 * self.node_capacity if settings.hops == 2 else one_hop_capacity
        self.nodes = [pair.source, pair.target]
        self.edges = []  # (owner, row)
        self._add_first_hop_nodes()
        first_hop = self.nodes[2:]
        expanded_windows = {node: pair.snapshot.read_window(node) for node in first_hop if settings.hops == 2}
        for window in expanded_windows.values():
            self._add_newest_neighbours(window, self._fanout)
        self._add_indexed_edges(first_hop)
        if settings.hops == 2:
            for owner, window in ({pair.target: pair.target_window} | expanded_windows).items():
                for row in window.rows:
                    if row.neighbour in self.nodes[2:]:
                        self._add_edge(owner, row)
        # Only the nodes whose records the pair reads have a degree and attributes.
        self.windows = {pair.source: pair.source_window, pair.target: pair.target_window} | expanded_windows
        for node in self.nodes[2:]:
            is_common = node in pair.source_rows and node in pair.target_rows
            if node in pair.history or (is_common and pair.spec.task == "u2u"):
                self.windows[node] = pair.snapshot.read_window(node)

    def _add_newest_neighbours(self, window, count):
        self.nodes += list(window.get_newest_rows(*self.nodes))[:count]

    def _add_first_hop_nodes(self):
        source_remaining = target_remaining = self._fanout
        for path in self._pair.selected_paths:
            first, last = path.rows[0].neighbour, path.rows[-1].neighbour
            first_cost, last_cost = first not in self.nodes, last not in self.nodes
            if first_cost <= source_remaining and last_cost <= target_remaining:
                self.nodes = list(dict.fromkeys([*self.nodes, first, last]))
                source_remaining -= first_cost
                target_remaining -= last_cost
        self._add_newest_neighbours(self._pair.source_window, source_remaining)
        self._add_newest_neighbours(self._pair.target_window, target_remaining)

    def _add_indexed_edges(self, first_hop):
        pair = self._pair
        for node in self.nodes[1:]:
            history_indices = pair.list_adjacent_history(node)
            if node in pair.source_rows:
                self._add_edge(pair.source, pair.source_rows[node])
            if node in pair.target_rows and (node in first_hop or node in pair.source_rows or history_indices):
                self._add_edge(pair.target, pair.target_rows[node])
            for history_index in history_indices:
                if node != pair.target and pair.history[history_index] in self.nodes[2:]:
                    self._add_edge(pair.history[history_index], pair.history_rows[history_index][node])

    def _add_edge(self, owner, row):
        is_new = owner != row.neighbour and not self._is_adjacent(owner, row.neighbour)
        if is_new and len(self.edges) < self.edge_capacity:
            self.edges.append((owner, row))

    def _is_adjacent(self, node, other_node):
        return any({owner, row.neighbour} == {node, other_node} for owner, row in self.edges)

    def get_distance(self, origin, node):
        """Return the distance without passing through the other endpoint, or None above 2."""
        if node in self.nodes[:2]:
            return 0 if node == origin else None
        if self._is_adjacent(origin, node):
            return 1
        is_at_2 = any(self._is_adjacent(origin, via) and self._is_adjacent(via, node) for via in self.nodes[2:])
        return 2 if is_at_2 else None
