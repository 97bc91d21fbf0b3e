// Describes elements as plain values, and updates the document to match them.
// An element is kept from one drawing to the next, so its focus, its selection and its typed text stay.

const SVG = "http://www.w3.org/2000/svg";
// The user changes these, so they are compared with the element and not with the last drawing.
const LIVE = ["value", "checked"];

const drawn = new WeakMap(); // for each element: its last attributes, and its children by their places

// A child is such a value, text, a number, or a list of children. Null and booleans are left out.
export const el = (tag, attributes, ...children) => ({ tag, attributes: attributes ?? {}, children });

export function render(children, parent) {
  const before = drawn.get(parent)?.children ?? new Map(), wanted = new Map(placed(children, ""));
  for (const [place, node] of before) if (!wanted.has(place)) node.remove();
  const after = new Map();
  let next = parent.firstChild;
  for (const [place, child] of wanted) {
    const node = before.get(place) ?? create(child, parent);
    update(node, child);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    after.set(place, node);
  }
  drawn.set(parent, { ...drawn.get(parent), children: after });
}

// A child's place is its `key`, or else its index. What is left out keeps its index, and so moves no other.
function* placed(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* placed(child, `${path}${index}.`);
    else if (child != null && typeof child !== "boolean" && child !== "") {
      const key = child.attributes?.key;
      yield [`${path}${key == null ? index : `=${key}`} ${child.tag ?? "#text"}`, child];
    }
  }
}

function create({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  return tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, child) {
  if (!child.tag) {
    if (node.data !== `${child}`) node.data = child;
    return;
  }
  const { attributes } = child, before = drawn.get(node)?.attributes ?? {};
  const isLive = (name) => LIVE.includes(name) && node.matches("input, select, textarea");
  for (const name of Object.keys({ ...before, ...attributes })) {
    if (name !== "key" && !isLive(name) && attributes[name] !== before[name]) setAttribute(node, name, attributes[name]);
  }
  render(child.children, node);
  // After the children, since a menu can only take the value of an option that it has.
  for (const name of Object.keys(attributes).filter(isLive)) if (node[name] !== attributes[name]) node[name] = attributes[name];
  drawn.get(node).attributes = attributes;
}

function setAttribute(node, name, value) {
  if (name.startsWith("on")) node[name.toLowerCase()] = value;
  else if (name === "style") Object.assign(node.style, value); // the page's policy forbids the attribute
  else if (name === "defaultValue") node.defaultValue = value;
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value);
}
