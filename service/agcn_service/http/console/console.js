// The forms, their state in the URL, and the requests that they make. Each is a preview, which no result counts.

import { fetchJson, fetchNode } from "./api.js";
import { createElement, createText, getElement } from "./elements.js";
import { createExperimentCard } from "./experiments.js";
import { showHistory } from "./nodes.js";
import { showRankings } from "./ranking.js";
import { parseCandidates, readRules, setOptions, showRuleOptions } from "./request_fields.js";

const TOP_K = 10;
const HISTORY_LENGTH = 8;
const MAX_CHECKED_CANDIDATES = 100;
const BUDGET_MS = 2000; // Long, because an interactive user prefers the model's scores to a fast fallback.
const REFRESH_INTERVAL_MS = 5000;
const URL_FIELDS = ["scenario", "source", "ranker", "compare"];

let overview = null;
let models = null;
let latestRequestNumber = 0;
const problems = { action: "", refresh: "" };

function showProblem(kind, error) {
  problems[kind] = error?.message ?? "";
  const message = problems.action || problems.refresh;
  Object.assign(getElement("problem"), { textContent: message, hidden: !message });
  if ((error?.status === 401 || error?.status === 403) && getElement("sign-in").hidden) {
    getElement("sign-in").hidden = false;
    getElement("key").focus();
  }
}

/** Run a user's action, and show its error if it fails. */
function runAction(action) {
  showProblem("action", null);
  return action().catch((error) => showProblem("action", error));
}

async function readOverview() {
  [overview, models] = await Promise.all([fetchJson("scenarios"), fetchJson("models")]);
  if (!Object.keys(overview.scenarios).length) throw new Error("agcn.yaml has no scenario.");
  const options = Object.entries(overview.scenarios).map(([name, { task }]) => [name, `${name} (${task})`]);
  setOptions(getElement("scenario"), options);
  showRuleOptions(overview.item_attributes);
  showRankerOptions();
}

async function loadConsole() {
  const state = new URLSearchParams(location.search);
  await readOverview();
  getElement("sign-in").hidden = true;
  getElement("request-form").hidden = false;
  refreshExperiments().catch((error) => showProblem("refresh", error));
  if (Object.hasOwn(overview.scenarios, state.get("scenario"))) getElement("scenario").value = state.get("scenario");
  await selectScenario(state);
}

async function refreshExperiments() {
  const paths = overview.experiments.map((name) => `experiments/${encodeURIComponent(name)}`);
  const reports = await Promise.all(paths.map((path) => fetchJson(path)));
  getElement("experiments").replaceChildren(...reports.map(createExperimentCard));
}

/** Follow changes of the configuration, and clear the error of an outage once it is over. */
async function refresh() {
  if (document.hidden || !getElement("sign-in").hidden) return;
  if (getElement("request-form").hidden) return runAction(loadConsole);
  try {
    await readOverview();
    await refreshExperiments();
    const hadProblem = problems.refresh;
    showProblem("refresh", null);
    if (hadProblem && getElement("source").value) await runAction(requestRankings);
  } catch (error) {
    showProblem("refresh", error);
  }
}

async function selectScenario(state = new URLSearchParams()) {
  const { task, context, examples } = overview.scenarios[getElement("scenario").value];
  getElement("source-title").textContent = task === "i2i" ? "Source item" : "Source user";
  getElement("context").replaceChildren(...context.map(createContextField));
  getElement("examples").replaceChildren(examples.length ? "Try" : "", ...examples.map(createExampleButton));
  getElement("source").value = state.get("source") ?? examples[0] ?? "";
  getElement("candidates").value = "";
  getElement("result").hidden = true;
  showRankerOptions(state.get("ranker") ?? "model", state.get("compare") ?? "");
  latestRequestNumber += 1; // Discards the response to any request in flight.
  if (getElement("source").value) await requestRankings();
}

function createContextField(name) {
  return createElement("label", {}, name, createElement("input", { name, placeholder: "optional" }));
}

function createExampleButton(id) {
  const onclick = () => {
    getElement("source").value = id;
    runAction(requestRankings);
  };
  return createElement("button.chip", { type: "button", onclick }, createText(id));
}

function getLiveVersion() {
  const { model, versions } = models.scenarios[getElement("scenario").value];
  return versions.findLast((version) => version.model === model)?.version;
}

function showRankerOptions(ranker, compare) {
  const name = getElement("scenario").value;
  const { versions } = models.scenarios[name];
  const { buckets } = overview.scenarios[name];
  // A directory of one model may not be a version on disk yet, so only an experiment or a second version lists it.
  const listedVersions = versions.length > 1 || (buckets.length && versions[0]?.gate) ? versions.toReversed() : [];
  const options = [
    ["served", buckets.length ? "This user's bucket" : "The live model"],
    ...buckets.map((bucket) => [`bucket:${bucket}`, `Bucket ${bucket}`]),
    ...listedVersions.map(({ version, live, gate }) => [
      `version:${version}`,
      `Version ${version}${live ? " (live)" : gate === "failed" ? " (failed the gate)" : ""}`,
    ]),
  ];
  setOptions(getElement("ranker"), options, ranker === "model" && buckets.length ? `version:${getLiveVersion()}` : ranker);
  setOptions(getElement("compare"), [["", "Nothing"], ["plain", "The same, without these rules"], ...options], compare);
}

function getRankerFields(value) {
  const [kind, name] = value.split(":");
  return { bucket: { bucket: name }, version: { version: Number(name) } }[kind] ?? {};
}

async function requestRankings() {
  const requestNumber = ++latestRequestNumber;
  getElement("result").ariaBusy = "true";
  try {
    await readOverview(); // A bucket or a version may have been added or removed since the last request.
    const state = Object.fromEntries(URL_FIELDS.map((id) => [id, getElement(id).value]));
    history.replaceState(null, "", `?${new URLSearchParams(state)}`);
    const [sourceType, targetType] = overview.scenarios[state.scenario].task.split("2").map((end) => ({ u: "user", i: "item" })[end]);
    const candidates = await parseCandidates(getElement("candidates").value, targetType);
    const [lists, source, nodes] = await Promise.all([
      fetchLists(state, candidates, targetType),
      fetchNode(sourceType, state.source, HISTORY_LENGTH),
      Promise.all(candidates.slice(0, MAX_CHECKED_CANDIDATES).map((id) => fetchNode(targetType, id))),
    ]);
    if (requestNumber !== latestRequestNumber) return; // A newer request has superseded this one.
    showHistory(sourceType, state.source, lists[0].response.source_known === false ? null : source);
    showRankings(lists, new Set(candidates.filter((_, index) => nodes[index] === null)));
    getElement("result").ariaBusy = "false";
  } catch (error) {
    if (requestNumber !== latestRequestNumber) return;
    getElement("result").hidden = true;
    throw error;
  }
}

function fetchLists({ scenario, source, ranker, compare }, candidates, targetType) {
  const filledInputs = [...getElement("context").querySelectorAll("input")].filter((input) => input.value);
  const rules = readRules(!candidates.length);
  getElement("rule-fields").textContent = JSON.stringify(rules);
  const body = {
    scenario,
    source,
    context: Object.fromEntries(filledInputs.map((input) => [input.name, input.value])),
    fields: targetType === "item" ? Object.keys(overview.item_attributes) : [],
    budget_ms: BUDGET_MS,
    explain: true,
    preview: true,
    ...(candidates.length ? { candidates } : { top_k: TOP_K }),
  };
  const variants = [["ranker", { ...getRankerFields(ranker), ...rules }]];
  if (compare) variants.push(["compare", compare === "plain" ? getRankerFields(ranker) : { ...getRankerFields(compare), ...rules }]);
  return Promise.all(
    variants.map(async ([id, fields]) => ({
      title: getElement(id).selectedOptions[0].text,
      response: await fetchJson(candidates.length ? "rerank" : "recommend", { ...body, ...fields }),
    })),
  );
}

function onSubmit(id, action) {
  getElement(id).addEventListener("submit", (event) => {
    event.preventDefault();
    runAction(action);
  });
}

onSubmit("request-form", requestRankings);
onSubmit("sign-in", () => {
  sessionStorage.setItem("key", getElement("key").value.trim());
  showProblem("refresh", null);
  return loadConsole();
});
getElement("scenario").addEventListener("change", () => runAction(selectScenario));
for (const id of ["ranker", "compare"]) {
  getElement(id).addEventListener("change", () => getElement("request-form").requestSubmit());
}
setInterval(refresh, REFRESH_INTERVAL_MS);
runAction(loadConsole);
