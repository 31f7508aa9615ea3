"""The training loop: other threads sample while one optimises, and the best validated weights are kept."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from agcn_core.config.model import TrainingSettings
from agcn_core.config.root import Config
from agcn_core.device.backend import Backend
from agcn_core.device.discovery import count_devices, create_backend
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.model.directory import ModelMetadata, ValidationRecord
from agcn_core.progress import create_progress_bar
from agcn_core.sampler.types import AnyInputs, InputBlock, get_logit_order
from agcn_core.sampler.vocabulary import Vocabulary, find_frequent_values, fit_content_weights, fit_feature_quantiles
from agcn_export.batch_sampler import BatchSampler, SampledBatch
from agcn_export.checkpoint import AnyNetwork, Checkpoint, build_network
from agcn_export.datasets import Batch, Dataset
from agcn_export.examples import select_examples
from agcn_export.history_network import HistoryNetwork
from agcn_export.item_embeddings import fit_item_vectors
from agcn_export.layers import Projection
from agcn_export.optimiser import build_optimisers

VALIDATION_ROUNDS = 12
PATIENCE = 4  # Rounds whose weights are not kept before training stops.
# A history network's later weights are kept if their validation loss is within this share of the lowest. Such a
# difference is noise, and stopping for it would forgo the gain that the falling learning rate brings.
_LOSS_TOLERANCE = 0.005
CONTEXT_DROPOUT = 0.3
FEATURE_DROPOUT = 0.1
# With tags or texts, this share of the queries see their targets without edges, and so teach the ranking of new items.
NEW_ITEM_SHARE = 0.2
_CALIBRATION_BATCH_COUNT = 32
_CALIBRATION_BYTES = 128 << 20
_VALIDATION_BYTES = 768 << 20
_ABSENT_LOGIT = -1e9
# The weight of the binary cross-entropy beside the softmax. A low one still calibrates, since only it sets the level of
# a case's logits, and it leaves more of the network's capacity to their order.
_CALIBRATION_WEIGHT = 0.1

logger = logging.getLogger("agcn")


class TrainingDevice(NamedTuple):
    network: torch.device
    sampler: Backend | None  # None samples on the CPU's cores.


def choose_device(config: Config, uses_history_sampler: bool) -> TrainingDevice:
    """Return where to train and to sample.

    Raises:
        AgcnError: If `device` is "cuda", and torch finds no GPU.
    """
    backend_name = config.engine.backend
    has_device = config.device != "cpu" and (backend_name == "cpu" or torch.cuda.is_available())
    if config.device == "cuda" and not has_device:
        raise AgcnError("device is cuda, but torch finds no CUDA device.")
    if not has_device:
        return TrainingDevice(torch.device("cpu"), None)
    # torch may have a GPU that the sampler cannot use, as without the extra "gpu". The CPU then samples for it.
    sampler_config = config.model_copy(update={"device": "auto"})
    samples_on_device = uses_history_sampler and count_devices(sampler_config, needs_provider=False)
    backend = create_backend(backend_name, uses_default_stream=True) if samples_on_device else None
    return TrainingDevice(torch.device(backend_name), backend)


def fit_network(
    graph: Graph, dataset: Dataset, metadata: ModelMetadata, settings: TrainingSettings, device: TrainingDevice
) -> Checkpoint:
    """Build the vocabulary and the network that `metadata` describes, and train it on `dataset`."""
    rng = np.random.default_rng(metadata.seed)
    schema = metadata.sampler.graph
    # Vectors are fitted on the edges of items. For u2i and i2i those are the labels, and vectors made ranking worse.
    uses_vectors = metadata.sampler.task == "u2u" and metadata.network.variant == "pooled"
    dimension = metadata.network.vectors if uses_vectors else 0
    items, vectors = fit_item_vectors(schema, graph, dataset.validation_from, dimension)
    vocabulary = Vocabulary(find_frequent_values(schema, graph), items, vectors, *fit_content_weights(schema, graph))
    if metadata.sampler.candidate_features:
        vocabulary = vocabulary._replace(feature_quantiles=fit_feature_quantiles(dataset.features))

    new_item_share = NEW_ITEM_SHARE * bool(schema.node_content_columns)

    def iterate_training_batches() -> Iterator[Batch]:
        return (_apply_input_dropout(batch, new_item_share, rng) for batch in dataset.iterate_training_batches(rng))

    with (
        _use_deterministic_torch(metadata.seed, device.network),
        closing(BatchSampler(graph, metadata, vocabulary, device.sampler)) as sampler,
    ):
        network = build_network(metadata, vocabulary)
        first_batches = sampler.sample_batches(islice(iterate_training_batches(), _CALIBRATION_BATCH_COUNT))
        examples = _calibrate_network(network, _take_batches(first_batches, _CALIBRATION_BYTES), rng)
        validation_batches = _take_batches(
            sampler.sample_batches(dataset.iterate_validation_batches()), _VALIDATION_BYTES
        )
        stream = sampler.sample_batches(iterate_training_batches())
        best_network, curve = _run_training_loop(
            network.to(device.network), stream, validation_batches, dataset, settings.learning_rate
        )
    metadata = metadata.model_copy(update={"curve": tuple(curve)})
    return Checkpoint(metadata, best_network.cpu().eval(), vocabulary, examples, dataset.trained_pairs)


def _apply_input_dropout(batch: Batch, new_item_share: float, rng: np.random.Generator) -> Batch:
    """Drop context values, candidate features and targets' edges at random, in place, as a request may lack them."""
    context, features = batch.queries.context, batch.queries.features
    context[rng.random(context.shape) < CONTEXT_DROPOUT] = MISSING_VALUE
    if new_item_share:
        batch.queries.headers["hides_target_edges"] = rng.random(len(context)) < new_item_share
    if features.size:
        features[(rng.random((batch.case[-1] + 1, features.shape[1])) < FEATURE_DROPOUT)[batch.case]] = np.nan
    return batch


def _compute_initial_logit(batches: list[Batch]) -> float:
    """Return the logit of a typical pair. It is far below 0, and learning that offset would destabilise early steps."""
    positive_rate = np.clip(np.concatenate([batch.label for batch in batches]).mean(), 1e-3, 1 - 1e-3)
    median_log_q = np.median(np.concatenate([batch.log_q for batch in batches]))
    return float(np.log(positive_rate / (1 - positive_rate)) + median_log_q)


def _take_batches(stream: Iterator[SampledBatch], max_bytes: int) -> list[SampledBatch]:
    """Take batches from `stream` until their inputs reach `max_bytes`. The size of a pair varies a hundredfold."""
    batches = []
    for batch, blocks in stream:
        batches.append((batch, blocks))
        max_bytes -= sum(array.nbytes for block in blocks for array in block.inputs)
        if max_bytes <= 0:
            break
    return batches


def _calibrate_network(network: AnyNetwork, batches: list[SampledBatch], rng: np.random.Generator) -> AnyInputs:
    """Set the network's standardisation and output bias from `batches`, and return example inputs."""
    inputs: list[Any] = [
        type(inputs)._make(torch.as_tensor(array).cpu().numpy() for array in inputs)
        for _, blocks in batches
        for inputs, _ in blocks
    ]
    network.calibrate(inputs)
    torch.nn.init.constant_(network.last.bias, _compute_initial_logit([batch for batch, _ in batches]))
    return select_examples(inputs, rng)


@contextmanager
def _use_deterministic_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch and use one thread, so that sums do not depend on the core count. Restore the settings on exit."""
    thread_count, was_deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The Adam moments of inactive units decay to denormals, which are very slow.
    is_cuda = device.type == "cuda"
    if is_cuda:  # Otherwise the gradients of embeddings and of indexing are summed by atomic additions, in any order.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.random.fork_rng(devices=[device] if is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if is_cuda:
                torch.cuda.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(thread_count)
        torch.set_flush_denormal(False)
        if is_cuda:
            torch.use_deterministic_algorithms(was_deterministic)


def _run_training_loop(
    network: AnyNetwork,
    stream: Iterator[SampledBatch],
    validation_batches: list[SampledBatch],
    dataset: Dataset,
    learning_rate: float,
) -> tuple[AnyNetwork, list[ValidationRecord]]:
    """Return the last averaged network with about the lowest validation loss, and the record of each round."""
    parameters, step_count = list(network.parameters()), dataset.step_count
    optimisers = build_optimisers(
        network, learning_rate, dataset.sharing_factor, uses_muon=isinstance(network, HistoryNetwork)
    )
    schedules = [
        LambdaLR(optimiser, lambda step: min(30 * (step + 1) / step_count, 1 - step / step_count))
        for optimiser in optimisers
    ]
    # A moving average of the weights validates stably even at a high learning rate, so early stopping is safe.
    ema_rate = min(1.0, 2 * VALIDATION_ROUNDS / step_count)
    ema = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(decay=1 - ema_rate))  # type: ignore[no-untyped-call]
    ema.update_parameters(network)  # The first update only copies, so this starts the average at the initial weights.
    averaged_network = best_network = cast(AnyNetwork, ema.module)
    if isinstance(network, HistoryNetwork):  # The average is a copy, and has no dropout.
        # The positives of a basket share one history, which the network could otherwise memorise.
        network.dropout_strength = min(dataset.sharing_factor - 1, 1)
    input_weights = []
    if isinstance(network, HistoryNetwork) and dataset.column_penalty:
        input_weights = [module.linear.weight for module in network.children() if isinstance(module, Projection)]
    curve: list[ValidationRecord] = []
    sample_count = best_round = 0
    tolerance = _LOSS_TOLERANCE if isinstance(network, HistoryNetwork) else 0
    with create_progress_bar("training", step_count, "steps") as progress_bar:
        for round_step_count in np.diff(np.linspace(0, step_count, VALIDATION_ROUNDS + 1).astype(int)):
            losses = []
            for batch, blocks in islice(stream, round_step_count):
                loss = _compute_loss(network, batch, blocks)
                network.zero_grad()
                penalty = sum(weight.norm(dim=0).sum() for weight in input_weights)
                (loss + dataset.column_penalty * penalty).backward()  # type: ignore[no-untyped-call]
                torch.nn.utils.clip_grad_norm_(parameters, 2.0, foreach=True)
                for optimiser, schedule in zip(optimisers, schedules, strict=True):
                    optimiser.step()
                    schedule.step()
                ema.update_parameters(network)
                losses.append(loss.detach())
                sample_count += len(batch.label)
                progress_bar.update()
            record = ValidationRecord(
                samples=sample_count,
                training_loss=_require_finite(torch.stack(losses).mean().item()),
                validation_loss=_compute_validation_loss(averaged_network, validation_batches),
            )
            curve.append(record)
            logger.debug("%s", record)
            if record.validation_loss <= min(entry.validation_loss for entry in curve) * (1 + tolerance):
                best_network, best_round = copy.deepcopy(averaged_network), len(curve)
            elif len(curve) - best_round == PATIENCE:
                break
    return best_network, curve


def _require_finite(loss: float) -> float:
    if not np.isfinite(loss):
        raise AgcnError(f"Training diverged with loss={loss}; lower the scenario's training.learning_rate.")
    return loss


def _compute_validation_loss(network: AnyNetwork, batches: list[SampledBatch]) -> float:
    with torch.no_grad():
        losses = [_compute_loss(network, batch, blocks).item() for batch, blocks in batches]
    return _require_finite(float(np.average(losses, weights=[len(batch.label) for batch, _ in batches])))


def _compute_loss(network: AnyNetwork, batch: Batch, blocks: list[InputBlock]) -> Tensor:
    """Return the mean over cases of the binary cross-entropy of a case's rows plus their softmax cross-entropy.

    In the softmax, each positive competes with the negatives of its case, and not with the other positives.
    """

    def to_tensor(array: NDArray[Any]) -> Tensor:
        return torch.as_tensor(array, device=network.last.weight.device)

    label, weight = to_tensor(batch.label), to_tensor(batch.weight)
    logits = torch.cat([network(*map(to_tensor, block.inputs)).flatten() for block in blocks])
    logits = logits[to_tensor(get_logit_order(blocks))] - to_tensor(batch.log_q.astype(np.float32))
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, label.float(), weight, reduction="sum")
    case_count = int(batch.case[-1]) + 1
    if case_count < len(label):
        if isinstance(network, HistoryNetwork):
            loss = loss * _CALIBRATION_WEIGHT
        index_in_case = np.arange(len(label)) - np.searchsorted(batch.case, batch.case)
        cells = to_tensor(batch.case), to_tensor(index_in_case)
        case_logits = logits.new_full((case_count, int(index_in_case.max()) + 1), _ABSENT_LOGIT)
        negative_totals = case_logits.index_put(cells, logits.masked_fill(label, _ABSENT_LOGIT)).logsumexp(1, True)
        margins = negative_totals.expand_as(case_logits)[cells] - logits
        loss = loss + (torch.nn.functional.softplus(margins) * (label * weight)).sum()
    return loss / case_count
