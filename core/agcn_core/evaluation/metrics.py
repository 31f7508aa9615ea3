"""AUC, and the metrics of ranked lists. Tied scores share their average rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array, Scores
from agcn_core.evaluation.bootstrap import Bootstrap, BootstrapSamples
from agcn_core.evaluation.results import CUTOFF
from agcn_core.graph.batches import Pairs

Mask = NDArray[np.bool_]


def compute_average_ranks(case: Int64Array, scores: Scores) -> Scores:
    """Return each row's rank within its case, where 1 is the highest score and ties share their average rank."""
    order = np.lexsort((-scores, case))
    case, scores = case[order], scores[order]
    starts_tie_group = np.append(True, (case[1:] != case[:-1]) | (scores[1:] != scores[:-1]))
    tie_group = np.cumsum(starts_tie_group) - 1
    ranks = np.empty(len(order))
    ranks[order] = (
        np.flatnonzero(starts_tie_group)[tie_group]
        - np.searchsorted(case, case)
        + (np.bincount(tie_group)[tie_group] + 1) / 2
    )
    return ranks


def _compute_share_below(scores: Scores, others: Scores) -> Scores:
    """Return, for each of `scores`, the share of `others` below it. A tie counts as half."""
    others = np.sort(others)
    return (np.searchsorted(others, scores) + np.searchsorted(others, scores, "right")) / (2 * max(len(others), 1))


def _compute_discount(ranks: NDArray[Any]) -> Scores:
    return np.where(ranks <= CUTOFF, 1 / np.log2(1 + ranks), 0)


def compute_rank_metrics(ranks: Scores) -> dict[str, Scores]:
    """Return the metrics of lists that each have one link, at `ranks`. The rank of an unlisted link is infinite."""
    return {"mrr": 1 / ranks, "ndcg": _compute_discount(ranks), "hit_rate": (ranks <= CUTOFF).astype(np.float64)}


class MetricCalculator:
    """Computes the metrics of any scores for one set of labelled pairs."""

    def __init__(self, pairs: Pairs, rng: np.random.Generator) -> None:
        assert pairs.label is not None
        self.label = pairs.label
        self.bootstrap = Bootstrap(pairs.source, rng)
        # Without a `case` column, one source's rows at one time form a case.
        columns = [pairs.source, pairs.at] if pairs.case is None else [pairs.case]
        keys = [column for column in columns if column is not None]
        self.case = np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel()
        self._positive_counts = np.bincount(self.case, self.label).astype(np.int64)
        has_both_classes = (self._positive_counts > 0) & (self._positive_counts < np.bincount(self.case))
        rows = np.flatnonzero(self.label & has_both_classes[self.case])
        # Each case with both classes is represented by the row of its first positive.
        self.case_rows = rows[np.unique(self.case[rows], return_index=True)[1]]

    def compute_metrics(self, scores: Scores, subsets: list[Mask]) -> list[dict[str, BootstrapSamples]]:
        """Compute the metrics on subsets of the pairs.

        Args:
            scores: One score for each pair.
            subsets: Masks over the pairs. A case is ranked whole, in the subset that has its first positive.

        Returns:
            For each subset, the bootstrap samples by metric name. A metric with too few sources is omitted.
        """
        case_metrics = self._compute_case_metrics(scores)
        results = []
        for subset in subsets:
            rows = self.case_rows[subset[self.case_rows]]
            metrics = {"auc": self._compute_auc(scores, subset)}
            for name, values in case_metrics.items():
                metrics[name] = self.bootstrap.compute_mean(rows, values[self.case[rows]])
            results.append({name: samples for name, samples in metrics.items() if samples is not None})
        return results

    def _compute_case_metrics(self, scores: Scores) -> dict[str, Scores]:
        ranks = compute_average_ranks(self.case, scores)[self.label]
        case = self.case[self.label]
        best_ranks = np.full(len(self._positive_counts), np.inf)
        np.minimum.at(best_ranks, case, ranks)
        ideal_gains = np.cumsum(_compute_discount(np.arange(1, CUTOFF + 1)))[
            np.clip(self._positive_counts, 1, CUTOFF) - 1
        ]
        gains = np.bincount(case, _compute_discount(ranks), len(best_ranks))
        return compute_rank_metrics(best_ranks) | {"ndcg": gains / ideal_gains}

    def _compute_auc(self, scores: Scores, subset: Mask) -> BootstrapSamples | None:
        """Compute AUC, which is the mean quantile of the positives among the negatives, and also the converse.

        A resample changes it by the sum of its changes to those two means (DeLong's method), so no resample is sorted.
        """
        positives = np.flatnonzero(subset & self.label)
        negatives = np.flatnonzero(subset & ~self.label)
        above = self.bootstrap.compute_mean(positives, _compute_share_below(scores[positives], scores[negatives]))
        below = self.bootstrap.compute_mean(negatives, 1 - _compute_share_below(scores[negatives], scores[positives]))
        return None if above is None or below is None else np.clip(above + below - below[0], 0, 1)
