// A ranking response: its items, and the duration of each stage.

import { createElement, formatCssPercent, getElement } from "./elements.js";
import { describeNode } from "./nodes.js";
import { showExplanation } from "./paths.js";

const STAGES = ["store", "sample", "model", "other"];
const ORIGINS = {
  trending: "frequent among the newest edges of all users.",
  "co-occurrence": "often chosen together with the source's items.",
  triangle: "one of three items that are often chosen together, near the source's items.",
  neighbour: "one or two edges away from the source.",
  content: "its categories, tags and words are like those of the source's items or of the context.",
  new: "an item without an edge yet, in a slot for new items.",
  pin: "pinned to this rank by a rule.",
  catalogue: "taken from all items.",
};

/** Show one list, or two side by side. Each of `lists` has a `title` and a `response`. */
export function showRankings(lists, unknownIds) {
  const cards = lists.map((list, index) => createCard(list, lists[1 - index]?.response.items, unknownIds));
  getElement("rankings").replaceChildren(...cards);
  getElement("result").classList.toggle("comparing", lists.length > 1);
  getElement("explanation").replaceChildren(createElement("p.note", {}, "There is nothing to rank for this source."));
  getElement("result").hidden = false;
  getElement("rankings").querySelector("button")?.click();
}

function createCard({ title, response }, otherItems, unknownIds) {
  const maxScore = Math.max(...response.items.map((item) => item.score), Number.MIN_VALUE);
  const rows = response.items.map((item, index) => {
    const otherIndex = otherItems?.findIndex((other) => other.id === item.id);
    const notes = [
      unknownIds.has(item.id) && "unknown id",
      otherItems && otherIndex !== index && (otherIndex < 0 ? "only here" : `${otherIndex + 1} in the other`),
      item.explanation?.rules.length > 0 && `rules: ${item.explanation.rules.join(", ")}`,
    ];
    return createElement("li", {}, createItemButton(item, index + 1, maxScore, notes.filter(Boolean)));
  });
  const origins = [...new Set(response.items.map((item) => item.origin).filter(Boolean))];
  const headings = ["#", "Item", origins.length ? "Score, origin" : "Score"];
  const bucket = response.bucket ? `, bucket ${response.bucket}` : "";
  return createElement(
    "section.card.ranking",
    {},
    createElement("h2", {}, `${title} `, createElement("span.aside.model-name", {}, `by ${response.model}${bucket}`)),
    response.degraded && createElement("p.warning", {}, `A fallback scored this request. Reason: ${response.degraded}.`),
    createElement("div.row.headings", {}, headings.map((heading) => createElement("span", {}, heading))),
    createElement("ol.items", {}, rows),
    createElement("p.note", {}, createElement("b", {}, "Score: "), describeScores(response.model)),
    origins.map((origin) => createElement("p.note", {}, createElement("b", {}, `${origin}: `), ORIGINS[origin] ?? "")),
    drawTimings(response.timings_ms),
  );
}

function describeScores(model) {
  if (!model.includes("@")) return `the value of the built-in scorer ${model}. Only the order has a meaning.`;
  return "the estimated probability that this item is the source's next (or, if trained on pairs, a link), times any boost.";
}

function createItemButton(item, rank, maxScore, notes) {
  const onclick = () => {
    for (const itemButton of getElement("rankings").querySelectorAll("button")) {
      itemButton.ariaPressed = String(itemButton === button);
    }
    showExplanation(item);
  };
  const scoreBar = createElement("span", { style: { width: formatCssPercent(item.score / maxScore) } });
  const description = describeNode(item.id, item.attributes);
  if (notes.length) description.append(createElement("small.remark", {}, notes.join(" · ")));
  const button = createElement(
    "button.row",
    { type: "button", onclick },
    createElement("span.aside", {}, String(rank)),
    description,
    createElement(
      "span.score",
      {},
      item.score.toPrecision(3),
      createElement("span.meter", {}, scoreBar),
      item.origin && createElement("small", {}, item.origin),
    ),
  );
  return button;
}

function drawTimings({ total, store, sample, model }) {
  const durations = { store, sample, model, other: Math.max(0, total - store - sample - model) };
  const segments = STAGES.map((stage) =>
    createElement(`span.${stage}`, { style: { width: formatCssPercent(durations[stage] / total) } }),
  );
  const legendEntries = STAGES.map((stage) =>
    createElement("span", {}, createElement(`i.${stage}`), `${stage} ${durations[stage].toFixed(2)}`),
  );
  return [
    createElement("h3", {}, `${total.toFixed(2)} ms in the service`),
    createElement("div.stages", {}, segments),
    createElement("div.legend", {}, legendEntries),
  ];
}
