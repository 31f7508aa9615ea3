// An experiment's buckets, each with its lift over the control and the lift's confidence interval.

import { createElement, formatCount, formatCssPercent, formatTime } from "./elements.js";

const LIFT_FORMAT = new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1, signDisplay: "exceptZero" });
const RATE_FORMAT = new Intl.NumberFormat("en", { style: "percent", minimumFractionDigits: 2 });
const MIN_AXIS_RANGE = 0.01;

const hasInterval = (lift) => lift?.value != null && lift.low != null && lift.high != null;

export function createExperimentCard(report) {
  const subtitle = `on ${report.scenario}${report.simulated ? ", with simulated users" : ""}`;
  const phases = [report, ...report.other_phases.toReversed()];
  return createElement(
    "section.card.experiment",
    {},
    createElement("h2", {}, `Experiment ${report.experiment} `, createElement("span.aside", {}, subtitle)),
    phases.map((phase) => createPhase(report, phase)),
  );
}

function createPhase(report, phase) {
  const period = phase.started ? `${formatTime(phase.started)} to ${formatTime(phase.last_request)} UTC` : "no requests yet";
  const weights = Object.entries(phase.buckets).map(([name, bucket]) => `${name} ${bucket.weight}`);
  const title = `${phase === report ? "Current" : "Earlier"} phase ${phase.phase}: ${period}; weights ${weights.join(", ")}`;
  const [columns, scale] = [listColumns(report, phase), createLiftScale(phase)];
  const headings = ["Bucket", ...columns.map(([heading]) => heading)];
  const table = createElement(
    "table",
    {},
    createElement("tr.headings", {}, headings.map((heading) => createElement("th", { scope: "col" }, heading)), createElement("td")),
    Object.entries(phase.buckets).map(([name, bucket]) => createBucketRow(name, bucket, columns, scale)),
  );
  return [
    report.other_phases.length > 0 && createElement("h3", {}, title),
    createElement("p.verdict", {}, createElement(`span.status.${phase.status}`, {}, phase.status), phase.verdict),
    table,
    ...phase.notes.map((note) => createElement("p.note", {}, note)),
  ];
}

/** Return each column's heading, and the function that gives its text for a bucket. */
function listColumns({ goal, value }, { metric }) {
  const events = goal === "click" ? "Clicks" : `${goal} events`;
  const rate = goal === "click" ? "Click-through rate" : `${goal} rate`;
  const titles = { ctr: rate, clicks_per_request: `${events} a request`, clicks_per_user: `${events} a user` };
  const getMetric = (bucket) => (metric === "clicks_per_user" ? bucket.users && bucket.clicks / bucket.users : bucket[metric]);
  const formatValue = ({ per_user: mean, lift }) => `${mean?.toFixed(2) ?? "-"}${lift ? `, ${formatLift(lift)}` : ""}`;
  return [
    ["Users", (bucket) => formatCount(bucket.users)],
    ["Requests", (bucket) => formatCount(bucket.requests)],
    ["Impressions", (bucket) => formatCount(bucket.impressions)],
    [events, (bucket) => formatCount(bucket.clicks)],
    [titles[metric], (bucket) => formatMetric(metric, getMetric(bucket))],
    ...(value ? [[`${value} a user`, (bucket) => formatValue(bucket.value)]] : []),
    ["Lift, with its 95% interval", (bucket) => (bucket.lift ? formatLift(bucket.lift) : "control")],
  ];
}

/** Return the ends of an axis that covers zero and every interval, and the map from a lift to a share of its width. */
function createLiftScale(report) {
  const lifts = Object.values(report.buckets).map((bucket) => bucket.lift).filter(hasInterval);
  const minLift = Math.min(0, ...lifts.map(({ low }) => low));
  const maxLift = Math.max(minLift + MIN_AXIS_RANGE, 0, ...lifts.map(({ high }) => high));
  return { minLift, maxLift, scaleLift: (value) => (value - minLift) / (maxLift - minLift) };
}

function createBucketRow(name, bucket, columns, { minLift, maxLift, scaleLift }) {
  const cells = columns.map(([heading, format]) =>
    createElement("td", {}, createElement("small.narrow-only", {}, heading), format(bucket)),
  );
  const zeroLabel = minLift < 0 && maxLift > 0 && createElement("small", {}, "0"); // At an end, the tick says it.
  const zeroLine = createElement("span.zero", { style: { left: formatCssPercent(scaleLift(0)) } }, zeroLabel);
  const plot = hasInterval(bucket.lift) && [
    createElement("div.axis", {}, zeroLine, drawInterval(bucket.lift, scaleLift)),
    createElement("div.ticks", {}, [minLift, maxLift].map((lift) => createElement("small", {}, LIFT_FORMAT.format(lift)))),
  ];
  return createElement("tr", {}, createElement("th", { scope: "row" }, name), cells, createElement("td.plot", {}, plot));
}

function formatMetric(metric, value) {
  if (value === null) return "-";
  return metric === "ctr" ? RATE_FORMAT.format(value) : value.toFixed(3);
}

function formatLift(lift) {
  if (!hasInterval(lift)) return "too early";
  return `${LIFT_FORMAT.format(lift.value)} (${LIFT_FORMAT.format(lift.low)} to ${LIFT_FORMAT.format(lift.high)})`;
}

function drawInterval(lift, scaleLift) {
  const status = lift.low > 0 ? "better" : lift.high < 0 ? "worse" : "undecided";
  const left = formatCssPercent(scaleLift(lift.low));
  const width = formatCssPercent(scaleLift(lift.high) - scaleLift(lift.low));
  return [
    createElement(`span.interval.${status}`, { style: { left, width } }),
    createElement(`span.point.${status}`, { style: { left: formatCssPercent(scaleLift(lift.value)) } }),
  ];
}
