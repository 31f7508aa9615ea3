// Nodes with their attributes, and the source's recent history.

import { fetchNode } from "./api.js";
import { createElement, createText, formatCount, formatTime, getElement } from "./elements.js";

const MAX_VALUE_LENGTH = 120;

/** Return the text of a node's title: an attribute that is named like one, or else none. */
export function getTitle(attributes) {
  const name = Object.keys(attributes ?? {}).find((key) => /(^|[\W_])(title|name)$/i.test(key) && attributes[key]);
  return name ? { name, text: formatValue(attributes[name]) } : null;
}

function formatValue(value) {
  const text = Array.isArray(value) ? value.join(", ") : String(value);
  return text.length > MAX_VALUE_LENGTH ? `${text.slice(0, MAX_VALUE_LENGTH)}…` : text;
}

/** Return the id and the title on one line, and the other attributes below. */
export function describeNode(id, attributes) {
  const title = getTitle(attributes);
  const others = Object.entries(attributes ?? {})
    .filter(([name, value]) => name !== title?.name && value != null && String(value) !== "")
    .map(([name, value]) => `${name}: ${formatValue(value)}`);
  return createElement(
    "span.description",
    {},
    createElement("span", {}, createText(id, "id"), title && [" ", createElement("b", {}, title.text)]),
    others.length > 0 && createElement("small", {}, others.join(" · ")),
  );
}

/** Return an element that gets the title of a node once it is read. */
export function createLazyTitle(type, id) {
  const element = createElement("span.title");
  if (type === "item") fetchNode(type, id).then((node) => element.append(getTitle(node?.attributes)?.text ?? ""));
  return element;
}

/** `node` is the result of `fetchNode`. */
export function showHistory(type, id, node) {
  const heading = createElement("h2", {}, `The source ${type}`);
  if (!node) {
    const hint = id === id.trim() ? "" : " It has a space at its start or end.";
    const warning = `The ${type} "${id}" is unknown.${hint} The list below is what any unknown ${type} would get.`;
    const text = node === null ? createElement("p.warning", {}, warning) : createElement("p.note", {}, "Its history cannot be read.");
    getElement("history").replaceChildren(heading, text);
    return;
  }
  const edges = node.edges.map((edge) =>
    createElement(
      "li",
      {},
      createElement("small", {}, edge.edge, edge.time && ` ${formatTime(edge.time)}`),
      createElement("span", {}, createText(edge.id ?? "(deleted)", "id"), " ", createLazyTitle(edge.type, edge.id)),
    ),
  );
  getElement("history").replaceChildren(
    heading,
    describeNode(id, node.attributes),
    createElement("h3", {}, `The newest ${edges.length} of its ${formatCount(node.degree)} edges`),
    createElement("ol.edges", {}, edges),
  );
}
