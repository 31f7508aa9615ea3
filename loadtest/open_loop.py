"""Latency against rate for one worker on Globo beside events, and the highest rate that fits. It needs k6."""

import json
import subprocess
from pathlib import Path

import orjson
from matplotlib.figure import Figure

from agcn.testing.service_process import ServiceProcess
from event_stream import EventStream
from harness import build_argument_parser, open_harness, time_requests

BUDGET_MS = 20
STEP_SECONDS = 6
RATES = range(50, 3001, 50)


def run_k6_step(k6_program: str, url: str, bodies_path: Path, rate: int) -> dict[str, float]:
    """Return the `median` and `p99` in milliseconds, and the share of responses that are `full` (not degraded)."""
    variables = {"URL": url, "BODIES": bodies_path, "RATE": rate, "SECONDS": STEP_SECONDS}
    command = [k6_program, "run", "--quiet", "--no-usage-report"]
    command += [f"--env={name}={value}" for name, value in variables.items()]
    return json.loads(subprocess.check_output([*command, Path(__file__).with_suffix(".js")]))


def plot_latency(summaries: dict[int, dict[str, float]], output_path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in ("median", "p99"):
        axes.plot(list(summaries), [summary[name] for summary in summaries.values()], marker="o", label=name)
    axes.axhline(BUDGET_MS, color="grey", linestyle=":", label="budget")
    axes.set(xlabel="Requests a second", ylabel="Milliseconds from the planned send time", ylim=(0, 2 * BUDGET_MS))
    axes.legend()
    figure.savefig(output_path, dpi=110)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--k6", default="k6")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/latency.png"))
    options = parser.parse_args()
    summaries = {}
    max_rate = 0
    with (
        open_harness(options.data, "globo", options.models) as harness,
        ServiceProcess(harness.project_directory) as service,
        EventStream(service.port, harness.traffic) as events,
    ):
        bodies = [body | {"top_k": 10} for body in harness.traffic.sample_bodies("u2i", 6000)]
        time_requests(service.port, "rerank", bodies[:1000])  # Warm-up.
        connection_rate = 1000 / time_requests(service.port, "rerank", bodies[1000:3000]).mean()
        bodies_path = harness.project_directory / "bodies.jsonl"
        bodies_path.write_bytes(b"\n".join(orjson.dumps(body | {"budget_ms": BUDGET_MS}) for body in bodies))
        for rate in RATES:
            with events.run():
                summaries[rate] = summary = run_k6_step(options.k6, service.url, bodies_path, rate)
            line = "a second: median {median:.0f} ms, p99 {p99:.0f} ms, {full:.1%} full responses".format(**summary)
            print(rate, line)
            # Fallbacks keep any rate within the budget, so a rate counts only if the model scored nearly all requests.
            if summary["p99"] <= BUDGET_MS and summary["full"] >= 0.99:
                max_rate = rate
            elif rate > max_rate + 100:
                break
    plot_latency(summaries, options.plot)
    print(f"The highest rate whose p99 fits {BUDGET_MS} ms: {max_rate} requests a second.", end=" ")
    print(f"That is {max_rate / connection_rate:.0%} of one connection's {connection_rate:.0f} without events.")


if __name__ == "__main__":
    main()
