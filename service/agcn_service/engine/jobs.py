"""A job inside the engine, from its arrival to its reply."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from agcn_core.arrays import Float32Array
from agcn_core.graph.content import MAX_CONTEXT_TOKENS
from agcn_core.sampler.types import QUERY_DTYPE, Queries
from agcn_service.engine.protocol import Channel, Job, JobFailure, JobResult, MessageKind, ModelKey

_ARRAY_DTYPES: tuple[Any, ...] = (QUERY_DTYPE, np.int32, np.int64, np.int32, np.float32, np.int64, np.float32)


@dataclass(slots=True)
class PendingJob:
    channel: Channel
    id: int
    model: ModelKey
    deadline: float
    queries: Queries
    best_count: int
    source_key: int  # For a visitor, the key of a local record.
    fetch_count: int = 0
    store_seconds: float = 0.0

    @classmethod
    def from_message(cls, channel: Channel, job: Job) -> "PendingJob":
        """Decode `job`. Its arrays are writable, since numba would compile each kernel again for read-only ones."""
        headers, context, targets, context_tokens, features, listed_keys, listed_features = (
            np.frombuffer(bytearray(content), dtype) for content, dtype in zip(job.arrays, _ARRAY_DTYPES, strict=True)
        )
        feature_count = len(features) // max(len(targets), 1)
        queries = Queries(
            headers,
            context[None],
            targets,
            context_tokens.reshape(1, -1, MAX_CONTEXT_TOKENS),
            features.reshape(len(targets), feature_count),
            listed_keys,
            listed_features.reshape(len(listed_keys), feature_count),
        )
        source_key = int.from_bytes(job.arrays[0][:8], "little", signed=True)
        return cls(channel, job.id, job.model, job.deadline, queries, job.best_count, source_key)

    def encode_values(self, logits: Float32Array) -> bytes:
        """Return `JobResult.values` for the logits of this job's targets."""
        if not self.best_count:
            return logits.tobytes()
        best = np.argpartition(-logits, min(self.best_count, len(logits)) - 1)[: self.best_count]
        return self.queries.targets[best[np.argsort(-logits[best], kind="stable")]].tobytes()


def send_replies(kind: MessageKind, replies: Iterable[tuple[PendingJob, JobResult | JobFailure]]) -> None:
    """Send each job's reply, with one write for each worker."""
    replies_by_channel = defaultdict[Channel, list[JobResult | JobFailure]](list)
    for job, reply in replies:
        replies_by_channel[job.channel].append(reply)
    for channel, channel_replies in replies_by_channel.items():
        channel.send_messages(kind, *channel_replies)
