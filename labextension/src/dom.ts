// Everything from a job reaches the page through these, and so as text.

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** `key` lets the focus find the button again after a redraw. */
export function button(key: string, className: string, onClick: () => void, ...children: (Node | string)[]) {
  const made = element("button", className, ...children);
  made.type = "button";
  made.dataset.key = key;
  made.addEventListener("click", onClick);
  return made;
}
