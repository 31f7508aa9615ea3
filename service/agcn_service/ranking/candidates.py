"""The values that pass between the stages of the request path."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array, Scores
from agcn_core.graph.encoding import hash_node_ids
from agcn_service.errors import DegradedReason

# The size of a chunk, and so of a scoring job. A long list queues once per chunk, so it cannot stall short lists.
MAX_CHUNK_SIZE = 256


class CandidateChunk(NamedTuple):
    """A slice of a `CandidateSet`, or the part of that slice that passed the filter."""

    offset: int  # The index at which the slice starts.
    indices: Int64Array  # Into the `CandidateSet`.
    keys: Int64Array

    def apply_mask(self, mask: NDArray[np.bool_]) -> "CandidateChunk":
        return CandidateChunk(self.offset, self.indices[mask], self.keys[mask])


def merge_chunks(chunks: Sequence[CandidateChunk]) -> CandidateChunk:
    """Concatenate all the chunks of a `CandidateSet`."""
    if len(chunks) == 1:
        return chunks[0]
    return CandidateChunk(
        0, np.concatenate([part.indices for part in chunks]), np.concatenate([part.keys for part in chunks])
    )


class CandidateSet(NamedTuple):
    """A request's candidates, as parallel sequences."""

    ids: Sequence[str]
    keys: Int64Array
    origins: Sequence[str] | None = None  # Only for generated candidates.
    is_truncated: bool = False  # Generation timed out with fewer than `top_k` candidates.

    @classmethod
    def from_ids(cls, node_type: str, ids: Sequence[str]) -> "CandidateSet":
        """Build the set of the nodes of `node_type` that have these `ids`."""
        return cls(ids, hash_node_ids(node_type, ids))

    def select_indices(self, indices: Int64Array) -> "CandidateSet":
        """Return the ids and keys at `indices`."""
        return CandidateSet([self.ids[index] for index in indices.tolist()], self.keys[indices])

    def to_chunk(self) -> CandidateChunk:
        """Return all candidates as one chunk, whatever its size."""
        return CandidateChunk(0, np.arange(len(self.keys)), self.keys)

    def split_into_chunks(self) -> list[CandidateChunk]:
        """Return chunks of at most MAX_CHUNK_SIZE candidates. An empty set has one empty chunk."""
        if len(self.keys) <= MAX_CHUNK_SIZE:
            return [self.to_chunk()]
        chunks = []
        for offset in range(0, len(self.keys), MAX_CHUNK_SIZE):
            keys = self.keys[offset : offset + MAX_CHUNK_SIZE]
            chunks.append(CandidateChunk(offset, np.arange(offset, offset + len(keys)), keys))
        return chunks


NO_CANDIDATES = CandidateSet((), np.empty(0, np.int64))


class ScoredCandidates(NamedTuple):
    """The candidates that passed the filter, with their scores."""

    indices: Int64Array  # Into the `CandidateSet`.
    scores: Scores  # Parallel to `indices`.
    model: str
    degraded: DegradedReason | None = None
    cold_count: int = 0  # The number of these candidates that have no edge.
    is_cold_source: bool = False


def merge_scores(chunks: Sequence[ScoredCandidates], is_truncated: bool) -> ScoredCandidates:
    """Concatenate the model's scores of consecutive chunks. With `is_truncated`, mark them as degraded."""
    if len(chunks) == 1 and not is_truncated:
        return chunks[0]
    return ScoredCandidates(
        indices=np.concatenate([chunk.indices for chunk in chunks]),
        scores=np.concatenate([chunk.scores for chunk in chunks]),
        model=chunks[0].model,
        degraded="deadline" if is_truncated else None,
        cold_count=sum(chunk.cold_count for chunk in chunks),
        is_cold_source=any(chunk.is_cold_source for chunk in chunks),
    )
