"""The median rerank of the default model against that of `pooled`, with interleaved requests to one worker."""

import numpy as np

import agcn
from agcn.testing.service_process import ServiceProcess, update_config
from harness import TIMED_REQUESTS, WARM_UP_REQUESTS, build_argument_parser, open_harness, time_requests
from quality import format_markdown_table


def main() -> None:
    options = build_argument_parser(__doc__).parse_args()
    rows = [["Set", "`history`, ms", "`pooled`, ms", "Ratio"]]
    for dataset in ("globo", "retail"):
        with open_harness(options.data, dataset, options.models) as harness:
            # Latency does not depend on the weights, so a short training suffices.
            scenario = {"task": "u2i", "model": "models/pooled", "training": {"samples": 2000}}
            experiment = {
                "scenario": "pooled",
                "buckets": {name: {"weight": 0.5, "model": "models/pooled"} for name in "ab"},
            }
            update_config(harness.project_directory, scenarios={"pooled": scenario}, experiments={"pooled": experiment})
            agcn.train("pooled", config=harness.config_path, variant="pooled")
            # Each request has its own user, so that neither model finds the other's records in the CPU cache.
            bodies = harness.traffic.sample_bodies("u2i", 2 * (WARM_UP_REQUESTS + TIMED_REQUESTS))
            bodies[1::2] = [body | {"scenario": "pooled"} for body in bodies[1::2]]
            with ServiceProcess(harness.project_directory) as service:
                latencies = time_requests(service.port, "rerank", bodies).reshape(-1, 2)[WARM_UP_REQUESTS:]
        history_ms, pooled_ms = np.median(latencies, axis=0)
        rows.append([dataset, f"{history_ms:.2f}", f"{pooled_ms:.2f}", f"{history_ms / pooled_ms:.2f}"])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
