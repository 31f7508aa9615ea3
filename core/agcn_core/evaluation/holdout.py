"""Selecting test pairs: labelled, of both classes, and outside the training data of every model under test."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.errors import AgcnError
from agcn_core.evaluation.bootstrap import MIN_SOURCES
from agcn_core.graph.batches import Pairs
from agcn_core.link_sampling import hash_trained_pairs
from agcn_core.model.directory import TRAINED_PAIRS_FILE
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.model import ModelScorer
from agcn_core.timestamps import format_time


class TrainingCoverage(NamedTuple):
    """The union of the training data of the models under test."""

    until: int | None  # The timestamp of the latest training label.
    pair_hashes: Int64Array  # Pair hashes, from models that were trained without times.

    @classmethod
    def from_scorers(cls, scorers: Iterable[Scorer]) -> "TrainingCoverage":
        models = [scorer for scorer in scorers if isinstance(scorer, ModelScorer)]
        times = [model.manifest.trained_until for model in models if model.manifest.trained_until is not None]
        pair_hashes = [_read_trained_pairs(model) for model in models if model.manifest.trained_until is None]
        return cls(until=max(times, default=None), pair_hashes=np.concatenate([np.empty(0, np.int64), *pair_hashes]))

    def covers(self, source: Int64Array, target: Int64Array, at: Int64Array | None) -> NDArray[np.bool_]:
        """Return whether each pair is training data. Raises AgcnError if `at` is None and a model used times."""
        # Between two users or two items, the reverse of a trained pair has the same subgraph, and usually its label.
        is_trained = np.isin(hash_trained_pairs(source, target), self.pair_hashes)
        is_trained |= np.isin(hash_trained_pairs(target, source), self.pair_hashes)
        if self.until is None:
            return is_trained
        if at is None:
            raise AgcnError('The model was trained on pairs with times, so the test pairs need an "at" column too.')
        return is_trained | (at <= self.until)

    def describe_remedy(self) -> str:
        if self.until is None:
            return "Hold some pairs out of training, and pass them with --pairs."
        return f"It saw labels up to {format_time(self.until)}; train with an earlier --until, or test on later data."


def _read_trained_pairs(model: ModelScorer) -> Int64Array:
    file = model.directory / TRAINED_PAIRS_FILE
    try:
        return np.asarray(np.load(file), np.int64)
    except (OSError, ValueError, EOFError):
        raise AgcnError(f"{file} is missing or damaged, so test pairs cannot be told from training pairs.") from None


def exclude_training_pairs(pairs: Pairs, coverage: TrainingCoverage, has_timestamps: bool) -> tuple[Pairs, list[str]]:
    """Return `pairs` without those in `coverage`, and a note on the number that were excluded.

    Raises:
        AgcnError: If the pairs lack labels or required times, or all of them are training data.
    """
    pairs.validate_labelled(has_timestamps)
    is_trained = coverage.covers(pairs.source, pairs.target, pairs.at)
    if len(is_trained) and is_trained.all():
        raise AgcnError(f"All {len(is_trained):,} pairs are the model's training data. {coverage.describe_remedy()}")
    notes = (
        [f"Left out {is_trained.sum():,} of the {len(is_trained):,} pairs as training data."]
        if is_trained.any()
        else []
    )
    return pairs.take_rows(np.flatnonzero(~is_trained)), notes


def validate_source_counts(pairs: Pairs) -> None:
    """Raise AgcnError unless each label occurs with at least MIN_SOURCES sources."""
    for label in (True, False):
        source_count = len(np.unique(pairs.source[pairs.label == label]))
        if source_count == 0:
            raise AgcnError(f"Evaluation needs both classes, and no test pair has the label {label:d}.")
        if source_count < MIN_SOURCES:
            raise AgcnError(
                f"Evaluation needs at least {MIN_SOURCES} sources with a pair of label {label:d}, "
                f"and has {source_count}."
            )
