// The side panel: each job with its verdict, its ranks, and what can be done with them.

import type { ReadonlyJSONObject } from "@lumino/coreutils";
import { Widget } from "@lumino/widgets";
import { showFreshness } from "../../dbgext/views/static/freshness.js";
import { button, element } from "./dom";
import { type Feed, type Job, NOTICES, type Tile } from "./feed";

const JOB_VERBS = ["diagnose", "stacks", "heatmap", "dashboard", "watch"];

export class JobsPanel extends Widget {
  private selected: { job: string; rank: number } | null = null;
  private drawn = "";
  private isPressed = false;
  private listing = element("div", "");

  constructor(
    private feed: Feed,
    private run: (command: string, args?: ReadonlyJSONObject) => void,
  ) {
    super();
    this.id = "dbgext-panel";
    this.addClass("dbgext-panel");
    const remedies = { reconnect: () => feed.retry(), rerun: () => feed.retry() };
    const { age, notice } = showFreshness({ freshness: feed.freshness, remedies }, this.node, "Reconnect");
    this.node.append(element("header", "", element("h2", "", "Distributed jobs"), age), notice, this.listing);
    feed.changed.connect(() => this.update());
    // A button that is replaced between press and release loses its click.
    for (const name of ["pointerdown", "pointerup", "pointerleave"]) {
      this.node.addEventListener(name, () => {
        this.isPressed = name === "pointerdown";
      });
    }
  }

  protected override onAfterShow(): void {
    this.feed.setVisible(true);
    this.update();
  }

  protected override onAfterHide(): void {
    this.feed.setVisible(false);
  }

  protected override onActivateRequest(): void {
    this.listing.querySelector("button")?.focus();
  }

  protected override onUpdateRequest(): void {
    const { phase, problem, jobs, more } = this.feed;
    const content = JSON.stringify([phase, problem, jobs, more, this.selected]);
    if (content === this.drawn || this.isPressed) return;
    this.drawn = content;
    const focused = this.node.contains(document.activeElement) && (document.activeElement as HTMLElement).dataset.key;
    this.node.toggleAttribute(
      "data-explained",
      !jobs.length && (Boolean(problem) || !["connecting", "ready"].includes(phase)),
    );
    this.listing.replaceChildren(
      ...(jobs.length ? jobs.map((job) => this.drawJob(job)) : [this.drawNotice()]),
      more ? element("p", "dbgext-notice", `%dist_jobs lists ${more} more.`) : "",
    );
    for (const each of this.node.querySelectorAll("button")) {
      if (each.dataset.key === focused) each.focus({ preventScroll: true });
    }
  }

  private drawNotice(): HTMLElement {
    const { phase, problem } = this.feed;
    const demo = button("demo", "", () => this.run("demo"), "Try the demo");
    const retry = button("retry", "", () => this.feed.retry(), "Try again");
    const offers = phase === "failed" ? [retry] : phase === "ready" || phase === "no-kernel" ? [demo] : [];
    const text = element("p", "", problem || NOTICES[phase]);
    text.role = "status";
    return element("div", "dbgext-notice", text, element("div", "dbgext-actions", ...offers));
  }

  private drawJob(job: Job): HTMLElement {
    const verbs = job.state === "ended" ? ["diagnose"] : [...JOB_VERBS, ...(job.demo ? ["end-demo"] : [])];
    const size = `${job.size.toLocaleString("en")} rank${job.size === 1 ? "" : "s"}${job.restarts ? ", restarted" : ""}`;
    const section = element(
      "section",
      "",
      element("h3", "", element("span", "", job.name), element("span", "dbgext-quiet", size)),
      element("p", "dbgext-summary", job.summary),
      job.last_seen ? element("p", "", job.last_seen) : "",
      this.drawActions(verbs, { job: job.name }),
      element(
        "div",
        "dbgext-ranks",
        ...job.hosts.flatMap((host) => [
          element("h4", "dbgext-quiet", host.label),
          ...host.tiles.map((tile) => this.drawRank(job.name, tile)),
        ]),
      ),
    );
    section.dataset.fades = "";
    section.ariaLabel = job.name;
    section.dataset.state = job.state;
    section.dataset.outcome = job.outcome?.state ?? "";
    return section;
  }

  private drawRank(job: string, tile: Tile): HTMLElement {
    const isOpen = this.selected?.job === job && this.selected.rank === tile.rank;
    const select = () => {
      this.selected = isOpen ? null : { job, rank: tile.rank };
      this.update();
    };
    const name = `${tile.count > 1 ? "ranks" : "rank"} ${tile.label}`;
    const parts = [element("i", "", tile.sign), element("b", "", name), element("span", "dbgext-quiet", tile.detail)];
    const row = button(`${job} ${tile.rank}`, "dbgext-row", select, ...parts);
    Object.assign(row, { title: tile.detail, ariaLabel: `${name}: ${tile.detail}`, ariaExpanded: String(isOpen) });
    row.dataset.role = tile.role;
    return element(
      "div",
      "",
      row,
      isOpen ? this.drawActions(["console", "pdb", "stacks"], { job, rank: tile.rank }) : "",
    );
  }

  private drawActions(verbs: string[], args: { job: string; rank?: number }): HTMLElement {
    const forJob: Record<string, string> = { "end-demo": "End the demo" };
    const forRank: Record<string, string> = { pdb: "pdb in a cell", stacks: "Its stack" };
    const buttons = verbs.map((verb) => {
      const label = (args.rank === undefined ? forJob : forRank)[verb] ?? verb.charAt(0).toUpperCase() + verb.slice(1);
      return button(`${args.job} ${args.rank} ${verb}`, "", () => this.run(verb, args), label);
    });
    return element("div", "dbgext-actions", ...buttons);
  }
}
