"""Construction of the scorer that a `model` setting names."""

from agcn_core.config.root import Config, Scenario
from agcn_core.graph.schema import Schema
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.heuristics import Heuristic, HeuristicScorer
from agcn_core.scorers.model import ModelScorer
from agcn_core.scorers.passthrough import PassthroughScorer

HEURISTIC_NAMES = tuple(heuristic.name.replace("_", "-") for heuristic in Heuristic)
BUILT_IN_SCORERS = (*HEURISTIC_NAMES, PassthroughScorer.name)


def build_sampler_spec(config: Config, scenario: Scenario) -> SamplerSpec:
    """Build the sampler spec of `scenario` from the schema and the store's cap in `config`."""
    return SamplerSpec(
        graph=Schema.from_config(config),
        task=scenario.task,
        cap=config.store.cap,
        context=tuple(sorted(scenario.context)),
        candidate_features=tuple(sorted(scenario.candidate_features)),
        settings=scenario.sampler,
    )


def open_scorer(config: Config, scenario: Scenario, model: str | None = None) -> Scorer:
    """Construct a scorer for a scenario's task.

    Args:
        config: The project's configuration.
        scenario: The scenario that supplies the task, the context and the sampler's settings.
        model: A name in BUILT_IN_SCORERS, or a model directory. The default is `scenario.model`.

    Raises:
        AgcnError: If the model cannot be loaded, or is incompatible with the configuration.
    """
    name = model or scenario.model
    if name == PassthroughScorer.name:
        return PassthroughScorer()
    if name in HEURISTIC_NAMES:
        return HeuristicScorer(name, build_sampler_spec(config, scenario))
    return ModelScorer(config.resolve_path(name), config, build_sampler_spec(config, scenario))
