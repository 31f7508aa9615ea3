// The paths behind a score. Each is a grid with one column per node and two per edge, so a bracket can end mid-edge.

import { createElement, createText, formatCount, formatTime, getElement } from "./elements.js";
import { createLazyTitle } from "./nodes.js";

const MAX_SHOWN_SHARES = 5;
const MIN_SHOWN_SHARE = 0.01;

export function showExplanation({ id, explanation }) {
  const pathCount = explanation?.path_count;
  const subtitle =
    pathCount > 0 &&
    createElement("span.aside", {}, `the strongest ${explanation.paths.length} of ${formatCount(pathCount)}`);
  getElement("explanation").replaceChildren(
    createElement("h2", {}, "Paths to ", createText(id), " ", subtitle),
    ...drawShares(explanation?.history ?? []),
    ...(explanation?.paths ?? []).map(drawPath),
    createElement("p.note", {}, getCaption(explanation)),
  );
}

function drawShares(history) {
  const chips = history
    .filter(({ share }) => share >= MIN_SHOWN_SHARE)
    .slice(0, MAX_SHOWN_SHARES)
    .map(({ type, id, share }) => {
      const percentage = createElement("small", {}, `${Math.round(100 * share)}%`);
      return createElement("span.chip", {}, percentage, createText(id), createLazyTitle(type, id));
    });
  return chips.length ? [createElement("p.history-shares", {}, "Because of", chips)] : [];
}

function getCaption(explanation) {
  if (!explanation) return "The response has no explanation for this item.";
  if (!explanation.path_count) return "No path of up to three edges joins the two, so the score rests on each end alone.";
  return "Values that adjacent edges share are marked. This is the evidence in the graph, not each path's part in the score.";
}

function drawPath({ nodes, edges, shared }) {
  const style = { gridTemplateColumns: `minmax(0, 3fr)${" 1fr 1fr minmax(0, 3fr)".repeat(edges.length)}` };
  const cells = nodes.flatMap((node, index) => [
    drawNode(node, index === 0 || index === edges.length),
    index < edges.length && drawEdge(edges[index]),
  ]);
  const valuesByEdges = Map.groupBy(shared, (value) => value.edges.join());
  return createElement("div.path", { style }, cells, [...valuesByEdges.values()].flatMap(drawBracket));
}

function drawNode({ type, id }, isEndpoint) {
  const selector = isEndpoint ? "div.node.endpoint" : "div.node";
  return createElement(selector, {}, createElement("small", {}, type), createText(id ?? "(deleted)"), createLazyTitle(type, id));
}

function drawEdge({ kind: edgeType, time }) {
  const timeLabel = time && createElement("small", { title: time }, formatTime(time));
  return createElement("div.edge", {}, createElement("small", {}, edgeType), timeLabel);
}

/** Return the grid line in the middle of an edge. Lines count from 1. */
const getMiddleLine = (edgeIndex) => 3 * edgeIndex + 3;

function drawBracket(sharedValues) {
  const startLine = getMiddleLine(sharedValues[0].edges[0]);
  const endLine = getMiddleLine(sharedValues[0].edges.at(-1));
  const chips = sharedValues.map(({ name, value }) =>
    createElement("span.chip", {}, createElement("small", {}, name), createText(String(value ?? "(unknown)"))),
  );
  const edgeNumbers = sharedValues[0].edges.map((index) => index + 1).join(", ");
  chips.unshift(createElement("small.narrow-only", {}, `Edges ${edgeNumbers} share`));
  return [
    createElement("div.bracket", { style: { gridColumn: `${startLine} / ${endLine}` } }),
    createElement("div.shared", { style: { gridColumn: `${startLine - 2} / ${endLine + 2}` } }, chips),
  ];
}
