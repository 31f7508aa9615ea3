// One step of open_loop.py: requests at a fixed rate, each timed from its scheduled send time.
import http from "k6/http";
import exec from "k6/execution";
import { SharedArray } from "k6/data";
import { Rate, Trend } from "k6/metrics";

const bodies = new SharedArray("bodies", () => open(__ENV.BODIES).trim().split("\n"));
const rate = Number(__ENV.RATE);
const latency = new Trend("latency");
const fullResponses = new Rate("full");

export const options = {
  summaryTrendStats: ["med", "p(99)"],
  systemTags: [],
  scenarios: {
    steady: { executor: "constant-arrival-rate", rate, duration: `${__ENV.SECONDS}s`, preAllocatedVUs: 100 },
  },
};

export default function () {
  const iteration = exec.scenario.iterationInTest;
  const response = http.post(`${__ENV.URL}/v1/rerank`, bodies[iteration % bodies.length]);
  latency.add(Date.now() - (exec.scenario.startTime + (1000 * iteration) / rate));
  fullResponses.add(response.status === 200 && response.body.includes('"degraded":null'));
}

export function handleSummary({ metrics }) {
  const { med, "p(99)": p99 } = metrics.latency.values;
  return { stdout: JSON.stringify({ median: med, p99, full: metrics.full.values.rate }) };
}
