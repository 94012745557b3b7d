// A click on a heatmap's cell shows its rank's stack. That is part of the figure, so it needs no kernel.
// Text from the rank goes in as text only.

const MARGIN_PX = 12;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function showCard({ rank, title, stack }, actions, click) {
  const frames = element("pre", decodeURIComponent(stack));
  const card = element("div", element("b", `Rank ${rank}. `), `${decodeURIComponent(title)}.`, frames);
  for (const [label, act] of Object.entries(actions)) {
    const button = card.appendChild(element("button", label));
    button.addEventListener("click", () => (card.hidePopover(), act()));
  }
  Object.assign(card, { className: "dbgext-rank-card", popover: "auto", role: "dialog", ariaLabel: `Rank ${rank}` });
  card.addEventListener("toggle", (event) => event.newState === "closed" && card.remove());
  document.body.append(card);
  card.showPopover();
  frames.scrollTop = frames.scrollHeight; // The innermost frame is the last.
  const within = (start, size, room) => `${Math.max(0, Math.min(start + MARGIN_PX, room - size - MARGIN_PX))}px`;
  card.style.left = within(click.clientX, card.offsetWidth, innerWidth);
  card.style.top = within(click.clientY, card.offsetHeight, innerHeight);
}

/** `actionsFor(job, rank)` gives the buttons for a rank of a live job, by their labels. */
export function showStacksOnClick(container, actionsFor = (_job, _rank) => ({})) {
  const known = new WeakSet();
  container.addEventListener("pointerover", (event) => {
    const plot = event.target.closest?.(".js-plotly-plot");
    if (!plot?.layout?.meta?.dbgext || !plot.on || known.has(plot)) return;
    known.add(plot);
    plot.on("plotly_click", ({ points, event: click }) => {
      const { job, rows } = plot.layout.meta.dbgext;
      const row = rows[points[0].y];
      // Later, or the click that opens it would count as one outside it.
      setTimeout(() => showCard(row, job ? actionsFor(job, row.rank) : {}, click));
    });
  });
}
