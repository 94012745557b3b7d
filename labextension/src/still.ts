// The static picture of a view, which its output keeps for when there is no kernel, or no extension.

import { element } from "./dom";

/** `node` holds the view and its styles. `date` is that of its data. */
export function still(node: HTMLElement, date: number | null): { "text/html": string; "text/plain": string } {
  const caption = `Not live. This is its last state, from ${new Date(date ?? Date.now()).toLocaleString()}.`;
  const copy = node.cloneNode(true) as HTMLElement;
  const inputs = node.querySelectorAll("input");
  for (const [index, input] of copy.querySelectorAll("input").entries()) {
    input.defaultValue = inputs[index]?.value ?? "";
  }
  for (const each of copy.querySelectorAll(".dbgext-halt, .dbgext-age"))
    each.replaceWith(element("span", "dbgext-age"));
  for (const each of copy.querySelectorAll("button, input, textarea")) each.setAttribute("disabled", "");
  for (const each of copy.querySelectorAll<HTMLElement>("[data-live]")) each.dataset.live = "false";
  const text = [...copy.querySelectorAll(".banner, .headline, .dbgext-transcript")].map((each) => each.textContent);
  const html = element("div", "dbgext-still", element("p", "dbgext-caption", caption), ...copy.childNodes).outerHTML;
  return { "text/html": html, "text/plain": [caption, ...text].join("\n") };
}
