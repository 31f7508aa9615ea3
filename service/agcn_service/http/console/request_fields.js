// The form's candidates and rules, as fields of a request.

import { fetchNode } from "./api.js";
import { getElement } from "./elements.js";

const MAX_LOOKUPS = 50;

/** Split pasted text into ids: a JSON list, or lines, commas and spaces. An id that the graph has is never split. */
export async function parseCandidates(text, nodeType) {
  try {
    const list = JSON.parse(text.replace(/(?<=[[,]\s*)(-?\d+)(?=\s*[,\]])/g, '"$1"')); // Keeps the digits of long ids.
    if (Array.isArray(list)) return list.map(String);
  } catch {
    // It is plain text.
  }
  let lookupCount = 0;
  async function split(part, separators) {
    const id = part.trim();
    if (!separators.length) return id ? [id.replace(/^(["'])(.+)\1$/, "$2")] : [];
    const [separator, ...others] = separators;
    if (!separator.test(id)) return split(id, others);
    if (lookupCount++ < MAX_LOOKUPS && (await fetchNode(nodeType, id))) return [id];
    return (await Promise.all(id.split(separator).map((piece) => split(piece, others)))).flat();
  }
  return (await Promise.all(text.split("\n").map((line) => split(line, [/[,;\t]/, /\s/])))).flat();
}

export function showRuleOptions(attributeTypes) {
  for (const id of ["filter-name", "boost-name", "limit-name"]) {
    const types = id === "limit-name" ? ["category", "tags"] : ["category", "tags", "number"];
    const names = Object.keys(attributeTypes).filter((name) => types.includes(attributeTypes[name]));
    setOptions(getElement(id), names.map((name) => [name, name]));
  }
}

/** Replace the options of `select` by `[value, text]` pairs, unless they are unchanged. The selection stays if it can. */
export function setOptions(select, options, value = select.value) {
  if (select.dataset.options !== JSON.stringify(options)) {
    select.dataset.options = JSON.stringify(options);
    select.replaceChildren(...options.map(([optionValue, text]) => new Option(text, optionValue)));
  }
  select.value = options.some(([optionValue]) => optionValue === value) ? value : (options[0]?.[0] ?? "");
}

export function readRules(isRecommendation) {
  const read = (id) => getElement(id).value.trim();
  function readFilter(prefix) {
    const [name, text] = [read(`${prefix}-name`), read(`${prefix}-value`)];
    const range = text.match(/^(-?[\d.]*?)\s*\.\.\s*(-?[\d.]*)$/);
    const bounds = range && { ...(range[1] && { min: +range[1] }), ...(range[2] && { max: +range[2] }) };
    return name && text && { [name]: bounds ?? text };
  }
  const rules = {
    filter: readFilter("filter"),
    boost: readFilter("boost") && [{ filter: readFilter("boost"), factor: +read("boost-factor") }],
    max_per: read("limit-name") && read("limit-count") && { [read("limit-name")]: +read("limit-count") },
    pin: read("pin") && [{ id: read("pin"), rank: 1 }],
    explore: isRecommendation && read("explore") ? +read("explore") : "",
    diversity: read("diversity") && +read("diversity"),
  };
  return Object.fromEntries(Object.entries(rules).filter(([, value]) => value !== ""));
}
