// DOM construction for the whole page. A string becomes a text node, so an id or a value is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

/** `createElement("span.chip", { title }, "text", child)`. Children that are false or null are omitted. */
export function createElement(selector, { style, ...properties } = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  Object.assign(element.style, style);
  element.append(...children.flat(2).filter((child) => child !== false && child != null));
  return element;
}

/** A user's text, which wraps and is never cut. `bdi` isolates right-to-left text from adjacent content. */
export const createText = (text, className = "value") => createElement(`bdi.${className}`, {}, text);

export const formatTime = (time) => time.slice(0, 16).replace("T", " ");
export const formatCssPercent = (fraction) => `${100 * fraction}%`;
export const formatCount = (number) => number.toLocaleString("en");
