// The dashboard. Its HTML comes escaped from the kernel's templates; nothing else here goes in as HTML.

import { showFreshness } from "./freshness.js";

const PIN_MS = 10_000;
const TABS = ["stacks", "heatmap", "history", "profile", "counters", "store", "console"];

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function button(label, attributes) {
  return element("button", { type: "button", ...attributes }, label);
}

function keyOf(node) {
  if (node.matches("summary")) return node.closest(".branch")?.firstElementChild.textContent + node.textContent;
  return JSON.stringify({ ...node.dataset });
}

// A refresh must not take the user's focus, scroll position, unfolded frames or marked text.
function replaceHtml(target, html) {
  const marked = getSelection();
  if (!marked.isCollapsed && target.contains(marked.anchorNode)) return false;
  const focused = target.contains(document.activeElement) && keyOf(document.activeElement);
  const unfolded = new Set([...target.querySelectorAll("details[open] > summary")].map(keyOf));
  const scrolled = target.querySelector(".scroll")?.scrollLeft;
  target.innerHTML = html;
  for (const node of target.querySelectorAll("summary, button")) {
    if (node.matches("summary")) node.parentElement.open = unfolded.has(keyOf(node));
    if (keyOf(node) === focused) node.focus({ preventScroll: true });
  }
  target.querySelector(".scroll")?.scrollTo(scrolled ?? 0, 0);
  return true;
}

// A grid is one stop for the Tab key, and the arrow keys move within it.
function moveFocus(event) {
  const group = event.target.closest("[data-arrows]");
  if (!group) return;
  const buttons = [...group.querySelectorAll("button")];
  const width = event.target.closest("tr")?.querySelectorAll("button").length ?? 1;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -width, ArrowDown: width }[event.key];
  if (!step) return;
  buttons[buttons.indexOf(event.target) + step]?.focus();
  event.preventDefault();
}

function makeRankBox(model, select) {
  const box = element("input", { type: "number", min: 0, required: "", title: "Enter shows this rank" });
  const problem = element("span", { role: "alert" });
  // In a JupyterLab output, Enter raises no `change`.
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    const size = model.get("size");
    box.max = size - 1;
    const advice = size ? `Give a rank from 0 to ${size - 1}.` : "The ranks are not known yet.";
    problem.textContent = box.validity.valid ? "" : advice;
    if (box.validity.valid) select(box.valueAsNumber);
  });
  for (const name of ["input", "blur"]) box.addEventListener(name, () => problem.replaceChildren());
  return [problem, element("label", {}, "Go to rank ", box)];
}

// The pin is drawn some time after it is handed over, and under the board, which may fill the window.
function revealNextPin(root) {
  const outputs = root.closest(".jp-OutputArea") ?? document.body;
  const pins = () => [...outputs.querySelectorAll(".pin")];
  const count = pins().length;
  const changes = new MutationObserver(() => {
    if (pins().length <= count) return;
    changes.disconnect();
    pins().at(-1).scrollIntoView({ block: "nearest" });
  });
  changes.observe(outputs, { childList: true, subtree: true });
  setTimeout(() => changes.disconnect(), PIN_MS);
}

function render({ model, el }) {
  const send = (action, more) => model.send({ action, ...more });
  const status = element("span", { class: "quiet", role: "status" });
  const rankBox = makeRankBox(model, (rank) => send("select", { rank }));
  const pause = button("Pause", { "data-action": "pause" });
  const actions = ["Refresh", "Pin", "Close"].map((label) => button(label, { "data-action": label.toLowerCase() }));
  const tabs = TABS.map((name) => button(name[0].toUpperCase() + name.slice(1), { role: "tab", "data-tab": name }));
  const parts = {
    banner: element("div", { "data-fades": "" }),
    ranks: element("div", {}),
    progress: element("div", {}),
    pane: element("div", { role: "tabpanel" }),
    detail: element("aside", { "aria-label": "The selected rank" }),
  };
  const title = element("b", {}, model.get("job"));
  const root = element("div", { class: "dbgext dbgext-board tex2jax_ignore mathjax_ignore" });
  root.dataset.lmSuppressShortcuts = "true"; // Or JupyterLab takes the arrow keys and Enter for itself.
  const freshness = showFreshness(model, root);
  root.append(
    element("div", { class: "dbgext-bar" }, title, status, freshness.age, ...rankBox, pause, ...actions),
    freshness.notice,
    parts.banner,
    element("div", { class: "dbgext-overview", "data-fades": "" }, parts.ranks, parts.progress),
    element("div", { role: "tablist", "data-arrows": "" }, ...tabs),
    element("div", { class: "dbgext-panels", "data-fades": "partly" }, parts.pane, parts.detail),
  );
  el.append(root);

  const shown = {};
  let isPressed = false; // A button that is replaced between press and release loses its click.
  const update = () => {
    status.textContent = model.get("status");
    pause.textContent = model.get("paused") ? "Resume" : "Pause";
    for (const [name, part] of Object.entries(parts)) {
      if (!isPressed && shown[name] !== model.get(name) && replaceHtml(part, model.get(name))) shown[name] = model.get(name);
    }
    const selection = model.get("selection");
    for (const tab of tabs) tab.ariaSelected = tab.dataset.tab === model.get("tab");
    for (const node of root.querySelectorAll("[data-rank]")) {
      const { rank, column } = node.dataset;
      node.ariaPressed = Number(rank) === selection.rank && (!column || column === selection.column);
    }
    for (const group of root.querySelectorAll("[data-arrows]")) {
      const stop = group.querySelector("[aria-pressed=true], [aria-selected=true]") ?? group.querySelector("button");
      for (const node of group.querySelectorAll("button")) node.tabIndex = node === stop ? 0 : -1;
    }
  };

  const view = Math.random();
  root.addEventListener("pointerdown", () => (isPressed = true));
  for (const name of ["pointerup", "pointerleave"]) root.addEventListener(name, () => (isPressed = false));
  root.addEventListener("keydown", moveFocus);
  root.addEventListener("click", (event) => {
    const data = event.target.closest("button")?.dataset ?? {};
    if (data.tab) send("tab", { tab: data.tab });
    if (data.rank) send("select", { rank: Number(data.rank), column: data.column });
    if (data.action) send(data.action, { view });
  });

  const onMessage = (message) => {
    if (message.ping) send("pong");
    if (message.pin && message.view === view) {
      revealNextPin(root);
      // The JupyterLab extension takes this, and can pin after a reload too. Without it, the kernel does.
      const event = new CustomEvent("dbgext-pin", { bubbles: true, cancelable: true, detail: message.pin });
      if (root.dispatchEvent(event)) send("keep", { bundle: message.pin });
    }
  };
  model.on("change", update);
  model.on("msg:custom", onMessage);
  update();
  send("pong");
  return () => {
    model.off("change", update);
    model.off("msg:custom", onMessage);
    freshness.stop();
  };
}

export default { render };
