// The pdb widget. Text from the rank goes in through textContent only.

import { showFreshness } from "./freshness.js";

const MODES = {
  breaking: "breaking in…",
  stopped: "stopped",
  inspecting: "blocked in a call",
  running: "running",
  closed: "closed",
};
const STEPS = ["next", "step", "return", "until", "continue"];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className && `dbgext-${className}`;
  made.append(...children);
  return made;
}

function button(className, onClick, ...children) {
  const made = element("button", className, ...children);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

function capitalised(word) {
  return word[0].toUpperCase() + word.slice(1);
}

function isUnfinished(text) {
  const lines = text.split("\n");
  const last = lines.at(-1);
  const code = text.replace(/(["'])(\\.|(?!\1).)*\1/g, "");
  const isOpen = (code.match(/[([{]/g) ?? []).length > (code.match(/[)\]}]/g) ?? []).length;
  const isBlock = lines.some((line) => line.trimEnd().endsWith(":"));
  return last.trim() !== "" && (isOpen || isBlock);
}

function describeQueue(lines, mode) {
  if (!lines.length) return "";
  const when = mode === "running" ? "At the next stop, or when you interrupt" : "Next";
  return `${when}: ${lines.join(" · ")}`;
}

const ranksOf = (model) => model.get("ranks") || String(model.get("rank"));
const isGroup = (model) => /\D/.test(ranksOf(model));

function open(model, ranks) {
  model.send({ action: "open", rank: Number.parseInt(ranks, 10) || 0, ranks });
}

// It switches on Enter alone: a stray key or click must not resume one rank and pause another.
function makeRankBox(model) {
  const box = element("input", "rank");
  Object.assign(box, { type: "text", title: "Enter switches to this rank, or to several, like 0-3 or all" });
  const title = element("span", "");
  const problem = element("span", "problem");
  problem.setAttribute("role", "alert");
  const update = () => {
    title.textContent = isGroup(model) ? "pdb on ranks " : "pdb on rank ";
    if (document.activeElement !== box) box.value = ranksOf(model);
  };
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    // A console that could not open has not learnt the job's size.
    const isClosed = model.get("mode") === "closed";
    const last = isClosed ? Number.POSITIVE_INFINITY : model.get("world_size") - 1;
    const wanted = box.value.replaceAll(" ", "").toLowerCase();
    const isList = /^\d+(-\d+)?(,\d+(-\d+)?)*$/.test(wanted) && wanted.split(/\D/).every((rank) => rank <= last);
    problem.textContent = isList || wanted === "all" ? "" : `Give a rank from 0${isClosed ? "" : ` to ${last}`}.`;
    if (problem.textContent) return;
    if (isClosed || wanted !== ranksOf(model)) open(model, wanted);
    box.blur();
  });
  box.addEventListener("blur", () => {
    problem.textContent = "";
    update();
  });
  return [[element("label", "", title, box), problem], update];
}

function makeToolbar(model, run, age) {
  const [rankBox, updateRank] = makeRankBox(model);
  const mode = element("span", "mode");
  mode.setAttribute("role", "status");
  const steps = STEPS.map((command) => button("", () => run(command), capitalised(command)));
  const diverge = button("", () => run("diverge"), "Diverge");
  diverge.title = "Run in step until the ranks take different lines";
  const interrupt = button("", () => model.send({ action: "interrupt" }), "Interrupt");
  const leave = button("", () => model.send({ action: "close" }), "Quit");
  const reopen = button("", () => open(model, ranksOf(model)), "Open again");
  const update = () => {
    const isClosed = model.get("mode") === "closed";
    updateRank();
    mode.textContent = MODES[model.get("mode")];
    mode.dataset.mode = model.get("mode");
    for (const step of [...steps, diverge]) step.disabled = !model.get("ready");
    diverge.hidden = !isGroup(model);
    interrupt.disabled = isClosed || (model.get("ready") && !model.get("can_interrupt"));
    leave.hidden = isClosed;
    reopen.hidden = !isClosed;
  };
  return [element("div", "toolbar", ...rankBox, mode, age, ...steps, diverge, interrupt, leave, reopen), update];
}

function rankTag(ranks, isInFocus = true) {
  const tag = element("span", "tag", ranks);
  tag.classList.toggle("dbgext-unfocused", !isInFocus);
  return tag;
}

function drawSets(sets, run) {
  const rows = sets.map(({ ranks, words, is_in_focus }) => {
    const row = button("set", () => run(`focus ${ranks}`), rankTag(ranks, is_in_focus), ` ${words}`);
    row.title = "Send commands only to these ranks";
    return row;
  });
  const isNarrowed = sets.some((set) => !set.is_in_focus);
  return isNarrowed ? [...rows, button("widen", () => run("focus all"), "Focus on all")] : rows;
}

function drawSource(view, run, inGroup) {
  const { file, first, current, lines } = view.source;
  return lines.map((text, index) => {
    const number = first + index;
    const isSet = view.breakpoints.includes(number);
    const toggle = (event) => run(`${isSet ? "clear" : inGroup && event.shiftKey ? "break --group" : "break"} ${file}:${number}`);
    const gutter = button("gutter", toggle, `${isSet ? "● " : ""}${number}`);
    const title = isSet ? "Clear the breakpoint" : `Set a breakpoint${inGroup ? ". With Shift, one that stops all ranks" : ""}`;
    Object.assign(gutter, { title, tabIndex: -1 });
    const here = (view.sets ?? []).filter((set) => set.line === number);
    const tags = inGroup ? [element("span", "tags", ...here.map((set) => rankTag(set.ranks, set.is_in_focus)))] : [];
    const row = element("div", "line", ...tags, gutter, element("span", "", text));
    row.classList.toggle("dbgext-current", number === current);
    row.classList.toggle("dbgext-marked", here.length > 0);
    row.classList.toggle("dbgext-breakpoint", isSet);
    return row;
  });
}

function drawVariables(view) {
  const differing = (view.differing ?? []).map(({ name, values }) => {
    const rows = values.map(([ranks, value]) => element("div", "", rankTag(ranks), ` ${value}`));
    return element("div", "differing", element("b", "", name), element("div", "values", ...rows));
  });
  const same = Object.entries(view.locals).map(([name, value]) => element("div", "", element("b", "", name), ` = ${value}`));
  return [...differing, ...same];
}

function makePanes(model, run) {
  const [sets, source, stack, variables] = ["sets", "source", "stack", "locals"].map((name) => element("div", name));
  const panes = element("div", "panes", source, element("div", "side", stack, variables));
  const fileName = (file) => file.split("/").at(-1);
  let shownPlace = "";
  const update = () => {
    const view = model.get("view");
    const inGroup = Boolean(view.sets);
    panes.classList.toggle("dbgext-of-group", inGroup);
    if (!view.source) return [sets, source, stack, variables].forEach((pane) => pane.replaceChildren());
    const { file, current } = view.source;
    const rows = drawSource(view, run, inGroup);
    const scrolled = [source.scrollTop, stack.scrollTop];
    sets.replaceChildren(...drawSets(view.sets ?? [], run));
    source.replaceChildren(...(rows.length ? rows : [`The rank cannot read ${file}.`]));
    const frames = view.stack.map((frame, index) => {
      const row = button(frame.own ? "frame" : "library", () => run(`frame ${index}`), `${frame.function}  ${fileName(frame.file)}:${frame.line}`);
      row.title = frame.file;
      row.classList.toggle("dbgext-current", index === view.selected);
      return row;
    });
    stack.replaceChildren(...frames);
    variables.replaceChildren(...drawVariables(view));
    [source.scrollTop, stack.scrollTop] = scrolled;
    // The panes follow the rank. While it stays, as when a breakpoint is set, they stay where the user put them.
    const place = JSON.stringify([model.get("rank"), file, current, view.selected]);
    if (place === shownPlace) return;
    shownPlace = place;
    requestAnimationFrame(() => {
      for (const pane of [source, stack]) {
        const row = pane.querySelector(".dbgext-current");
        if (row) pane.scrollTop = row.offsetTop - pane.clientHeight / 2 + row.clientHeight / 2;
      }
    });
  };
  return [element("div", "", sets, panes), update];
}

function makePrompt(model, run) {
  const input = element("textarea", "input");
  Object.assign(input, { rows: 1, spellcheck: false, placeholder: "where, up, p x, any statement. Tab completes." });
  input.setAttribute("aria-label", "pdb command");
  const hints = element("div", "hints");
  let back = 0;
  const set = (text) => {
    input.value = text;
    input.rows = text.split("\n").length;
  };
  input.addEventListener("input", () => {
    input.rows = input.value.split("\n").length;
    hints.textContent = "";
  });
  input.addEventListener("keydown", (event) => {
    const before = input.value.slice(0, input.selectionStart);
    const history = model.get("history");
    if (event.key === "Enter" && (event.shiftKey || isUnfinished(input.value))) {
      const line = before.split("\n").at(-1);
      input.setRangeText(`\n${line.match(/^ */)[0]}${line.trimEnd().endsWith(":") ? "    " : ""}`, input.selectionStart, input.selectionEnd, "end");
      input.rows += 1;
    } else if (event.key === "Enter") {
      run(input.value.trimEnd());
      set("");
      back = 0;
      hints.textContent = "";
    } else if (event.key === "Tab" && !event.shiftKey && /[\w.]$/.test(before)) {
      model.send({ action: "complete", text: before });
    } else if (event.key === "ArrowUp" && !before.includes("\n") && back < history.length) {
      set(history.at(-++back));
    } else if (event.key === "ArrowDown" && back > 0 && !input.value.slice(input.selectionStart).includes("\n")) {
      set(--back ? history.at(-back) : "");
    } else if (event.ctrlKey && !input.value && (event.key === "d" || event.key === "c")) {
      model.send({ action: event.key === "d" ? "close" : "interrupt" });
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  });
  const complete = ({ text, start, matches }) => {
    if (!matches.length || input.value.slice(0, input.selectionStart) !== text) return;
    let common = matches[0];
    while (!matches.every((match) => match.startsWith(common))) common = common.slice(0, -1);
    input.setRangeText(common, start, text.length, "end");
    hints.textContent = matches.length > 1 ? matches.slice(0, 40).join("  ") : "";
  };
  const sign = element("span", "");
  return [element("div", "", element("label", "prompt", sign, input), hints), sign, input, complete];
}

function render({ model, el }) {
  const run = (line) => model.send({ action: "run", line });
  const root = element("div", "console");
  const freshness = showFreshness(model, root);
  const [toolbar, updateToolbar] = makeToolbar(model, run, freshness.age);
  const [panes, updatePanes] = makePanes(model, run);
  const [prompt, sign, input, complete] = makePrompt(model, run);
  const warning = element("div", "warning");
  const transcript = element("pre", "transcript");
  transcript.setAttribute("role", "log");
  const queued = element("div", "queued");
  root.append(toolbar, freshness.notice, warning, panes, transcript, queued, prompt);
  for (const part of [warning, panes, transcript, queued, toolbar.querySelector(".dbgext-mode")]) part.dataset.fades = "";
  root.dataset.lmSuppressShortcuts = "true"; // Or JupyterLab takes Tab and Enter for itself.
  el.append(root);

  const updateState = () => {
    updateToolbar();
    warning.textContent = model.get("warning");
    queued.textContent = describeQueue(model.get("queued") ?? [], model.get("mode"));
    sign.textContent = model.get("prompt") || "(Pdb)";
    input.disabled = model.get("mode") === "closed";
    root.dataset.ready = model.get("ready");
  };
  const updateTranscript = () => {
    transcript.textContent = model.get("transcript");
    requestAnimationFrame(() => (transcript.scrollTop = transcript.scrollHeight));
  };
  // The kernel asks whether a page still shows this console. Timers would not do: hidden tabs throttle them.
  const onMessage = (message) => (message.ping ? model.send({ action: "pong" }) : complete(message));
  const listeners = [
    ...["rank", "ranks", "prompt", "mode", "ready", "can_interrupt", "warning", "queued"].map((name) => [`change:${name}`, updateState]),
    ["change:transcript", updateTranscript],
    ["change:view", updatePanes],
    ["msg:custom", onMessage],
  ];
  for (const [event, listener] of listeners) model.on(event, listener);
  [updateState, updateTranscript, updatePanes].forEach((update) => update());
  model.send({ action: "pong" });
  return () => {
    for (const [event, listener] of listeners) model.off(event, listener);
    freshness.stop();
  };
}

export default { render };
