// What the server or a link sends only ever becomes a text node, never markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export const button = (text, ariaLabel, onclick) =>
  element("button", { type: "button", className: "small", ariaLabel, title: ariaLabel, onclick }, [text]);

/** The rows of a `dl`. */
export const rows = (entries) =>
  entries.flatMap(([name, value]) => [element("dt", {}, [name]), element("dd", {}, [value])]);

/** Shows `text` in `node`, or hides the node if there is none. */
export function say(node, text) {
  node.hidden = !text;
  node.textContent = text;
}
