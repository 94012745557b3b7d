// The static picture of a view, which its output keeps for when there is no kernel, or no extension.

import { element } from "./dom";

const ONLY_WHEN_LIVE = [
  ".dbgext-halt, .dbgext-age, .dbgext-prompt, .dbgext-bar label",
  ".dbgext-toolbar button, button[data-action], [role=tab][aria-selected=false]",
].join();

/** `node` holds the view and its styles. `date` is that of its data. */
export function still(node: HTMLElement, date: number | null): { "text/html": string; "text/plain": string } {
  const caption = `This is the last state of a live view, from ${new Date(date ?? Date.now()).toLocaleString()}.`;
  const copy = node.cloneNode(true) as HTMLElement;
  const all = (selector: string) => [...copy.querySelectorAll<HTMLElement>(selector)];
  for (const each of all(ONLY_WHEN_LIVE)) each.remove();
  for (const each of all("input")) each.replaceWith((each as HTMLInputElement).value);
  for (const each of all("button")) each.setAttribute("disabled", "");
  for (const each of all("[data-live]")) each.dataset.live = "false";
  // An untrusted notebook loses the styles, and the attributes that grey it out.
  for (const each of all(".banner")) each.className = "banner";
  for (const each of all(".dbgext-bar > *, .axis > *")) each.after(" ");
  const text = all(".banner, .headline, .dbgext-transcript").map((each) => each.textContent);
  const html = element("div", "", element("p", "", caption), ...copy.childNodes).outerHTML;
  return { "text/html": html, "text/plain": [caption, ...text].join("\n") };
}
