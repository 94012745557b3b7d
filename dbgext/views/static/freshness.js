// Whether a view is live. The kernel sends beats (frontends/heartbeat.py), and the page judges them and their absence.
// Only spans of time are compared, so the two clocks need not agree.

/** @typedef {{reason: string, remedy?: "reconnect" | "rerun", is_last?: boolean}} Halt */
/** @typedef {{has_data: boolean, age: number, overdue_at: number, halt: Halt | null}} Beat */
/** @typedef {{reconnect?: () => void, rerun?: (() => void) | null}} Remedies Null is for one that does not apply. */

const SILENCE_S = 10; // Five beats.
const TICK_MS = 500;

export class Freshness {
  /** @type {Set<() => void>} */
  listeners = new Set();
  /** @type {Beat | null} */
  #beat = null;
  /** @type {Halt | null} */
  #interruption = null;
  #heardAt = Date.now();
  #awaitedSince = Date.now();
  #isAwaited = true;

  /** @param {Beat} beat */
  hear(beat) {
    this.#beat = beat;
    this.#heardAt = this.#awaitedSince = Date.now();
    this.#interruption = null;
    this.#isAwaited = false;
    this.#tell();
  }

  /** The page knows why no beat will come. @param {Halt} halt */
  interrupt(halt) {
    this.#interruption = halt;
    this.#tell();
  }

  /** The page has asked for a beat. */
  expect() {
    this.#interruption = null;
    this.#awaitedSince = Date.now();
    this.#isAwaited = true;
    this.#tell();
  }

  /** The date of the data by the browser's clock, in milliseconds, or null while there is none. */
  get date() {
    return this.#beat?.has_data ? this.#heardAt - this.#beat.age * 1000 : null;
  }

  /** Why the view is not live. @returns {Halt | null} */
  get halt() {
    const beat = this.#isAwaited ? null : this.#beat;
    const silence = (Date.now() - this.#awaitedSince) / 1000;
    if (this.#interruption) return this.#interruption;
    if (beat?.halt?.is_last) return beat.halt;
    if (silence > SILENCE_S && !this.#isExempt(beat)) return { reason: "The kernel does not answer.", remedy: "reconnect" };
    if (!beat) return null;
    if (beat.halt) return beat.halt;
    return beat.age + silence > beat.overdue_at ? { reason: "The refresh is overdue.", remedy: "rerun" } : null;
  }

  get isLive() {
    return !this.#isAwaited && !this.halt;
  }

  get age() {
    if (this.date === null) return "";
    const seconds = Math.max(0, (Date.now() - this.date) / 1000);
    if (seconds < 120) return `${Math.floor(seconds)} s old`;
    return seconds < 7200 ? `${Math.floor(seconds / 60)} min old` : `${Math.floor(seconds / 3600)} h old`;
  }

  /** A kernel of the first release sends no beats, so its silence says nothing. */
  #isExempt(beat) {
    return beat?.overdue_at === Number.POSITIVE_INFINITY;
  }

  #tell() {
    for (const listener of this.listeners) listener();
  }
}

/** A widget's first beat is part of its restored state, and of unknown age. So only changes count. */
function followWidget(model) {
  const freshness = new Freshness();
  const hear = () => freshness.hear(model.get("beat"));
  model.on("change:beat", hear);
  const reconnect = () => model.send({ action: "pong" });
  return { freshness, remedies: { reconnect }, release: () => model.off("change:beat", hear) };
}

/**
 * Marks `root` with `data-live`, which greys it out. The view places `age` and `notice`, and calls `stop` at its end.
 * @param {{freshness?: Freshness, remedies?: Remedies}} model The extension's has both; a widget's has neither.
 * @param {HTMLElement} root
 */
export function showFreshness(model, root, rerunLabel = "Run the cell again") {
  const labels = { reconnect: "Reconnect", rerun: rerunLabel };
  const { freshness, remedies, release } = model.freshness ? model : followWidget(model);
  const age = Object.assign(document.createElement("span"), { className: "dbgext-age" });
  const notice = Object.assign(document.createElement("div"), { className: "dbgext-halt" });
  const reason = Object.assign(document.createElement("span"), { role: "alert" });
  const remedy = Object.assign(document.createElement("button"), { type: "button" });
  remedy.addEventListener("click", () => remedies[freshness.halt?.remedy]?.());
  notice.append(reason, remedy);

  // Text that is set again would lose the user's selection, and be read out again.
  const write = (node, text) => node.textContent === text || node.replaceChildren(text);
  const update = () => {
    const { halt, isLive } = freshness;
    const label = remedies[halt?.remedy] === null ? "" : labels[halt?.remedy];
    const isOffered = Boolean(label && remedies[halt.remedy]);
    root.dataset.live = isLive;
    write(age, freshness.age ? `data ${freshness.age}` : halt ? "" : "connecting…");
    write(reason, halt ? `Not live. ${halt.reason}${label && !isOffered ? ` ${label}.` : ""}` : "");
    write(remedy, isOffered ? label : "");
    notice.hidden = !halt;
    remedy.hidden = !isOffered;
  };
  const timer = setInterval(update, TICK_MS);
  freshness.listeners.add(update);
  update();
  const stop = () => {
    clearInterval(timer);
    freshness.listeners.delete(update);
    release?.();
  };
  return { age, notice, stop };
}
