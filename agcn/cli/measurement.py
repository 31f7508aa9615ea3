"""The commands that measure quality and speed."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import agcn
from agcn.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    ScenarioArgument,
    Variant,
    app,
)


@app.command()
def evaluate(
    scenario: ScenarioArgument,
    pairs: Annotated[Path | None, Option(metavar="FILE", help="Labelled pairs. The default samples the log.")] = None,
    baseline: Annotated[str | None, Option(metavar="COL", help="A column with your own ranker's scores.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with plots.")] = None,
    variant: Annotated[list[Variant] | None, Option(help="Also train and compare this network. Repeatable.")] = None,
    training_pairs: Annotated[Path | None, Option(metavar="FILE", help="The pairs that variants train on.")] = None,
    model: Annotated[list[str] | None, Option(help="A model directory or a built-in scorer. Repeatable.")] = None,
    recommend: Annotated[bool, Option("--recommend", help="Test whole lists, retrieval included.")] = False,
    json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Compare a model with the built-in scorers and yours."""
    from agcn_core.evaluation.text_report import format_evaluation

    variants: Any = [member.value for member in variant or ()]
    result = agcn.evaluate(
        scenario,
        pairs,
        config=config,
        model=model,
        baseline=baseline,
        variants=variants,
        training_pairs=training_pairs,
        recommend=recommend,
        report=report,
    )
    print(result.model_dump_json(indent=1) if json else format_evaluation(result))


@app.command()
def experiment(
    name: Annotated[str, Argument(metavar="NAME")], json: JsonOption = False, config: ConfigOption = DEFAULT_CONFIG
) -> None:
    """Print an experiment's results."""
    from agcn_service.experiments.text_report import format_report

    report = agcn.get_experiment_report(name, config=config)
    print(report.model_dump_json(indent=1) if json else format_report(report))


@app.command()
def bench(
    scenario: Annotated[str | None, Argument(metavar="[SCENARIO]", help="The default is every scenario.")] = None,
    requests: Annotated[int, Option(min=1, max=100_000)] = 200,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Time your models on your graph, stage by stage and by batch size."""
    from agcn.store_access import open_loaded_store
    from agcn_service.jobs.benchmark import run_benchmark

    with open_loaded_store(config) as (loaded_config, url):
        for line in run_benchmark(loaded_config, url, scenario, requests):
            print(line, flush=True)
