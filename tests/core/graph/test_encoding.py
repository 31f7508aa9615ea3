"""Node keys."""

from hypothesis import given
from hypothesis import strategies as st

from agcn_core.graph.encoding import hash_node_id, hash_node_ids


@given(node_type=st.sampled_from(["user", "item"]), ids=st.lists(st.text(), min_size=1))
def test_hash_node_id_matches_the_batch_function(node_type, ids):
    assert [hash_node_id(node_type, node_id) for node_id in ids] == hash_node_ids(node_type, ids).tolist()
