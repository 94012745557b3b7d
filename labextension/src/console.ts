// pdb in a dockable tab. It is the notebook widget's own view.

import type { JSONObject } from "@lumino/coreutils";
import { Widget } from "@lumino/widgets";
import pdb from "../../dbgext/views/static/console.js";
import { element } from "./dom";
import type { RemoteView } from "./remote";
import type { Views } from "./views";

const BLANK = { transcript: "", history: [], mode: "breaking", ready: false, warning: "", view: {} };

export class ConsoleTab extends Widget {
  private view: RemoteView | null = null;
  private erase: (() => void) | null = null;

  constructor(
    readonly job: string,
    public rank: number,
    private views: Views,
  ) {
    super();
    this.addClass("dbgext-console-tab");
    this.open(rank);
  }

  reopen(): void {
    if (!this.view || this.view.state.mode === "closed") this.send({ action: "open", rank: this.rank });
  }

  /** Closing the console resumes the rank. */
  override dispose(): void {
    this.letGo();
    super.dispose();
  }

  protected override onActivateRequest(): void {
    this.node.querySelector("textarea")?.focus();
  }

  private send(message: JSONObject): void {
    if (this.view && !this.view.ending) this.view.send(message);
    else if (message.action === "open") this.open(message.rank as number);
  }

  private open(rank: number): void {
    this.letGo();
    this.showRank(rank);
    const view = this.views.openConsole(this.job, rank, this);
    this.view = view;
    if (!view) {
      this.node.replaceChildren(element("p", "dbgext-notice", "A console needs a notebook with a running kernel."));
      return;
    }
    view.changed.connect(() => this.showRank(view.state.rank as number));
    view.assume({ ...BLANK, rank, world_size: rank + 1, ...view.state });
    const model = { ...view.model({ rerun: null }), send: (message: JSONObject) => this.send(message) };
    this.node.replaceChildren();
    this.erase = pdb.render({ model, el: this.node });
  }

  private showRank(rank: number): void {
    this.rank = rank;
    this.title.label = `pdb ${this.view?.state.ranks || rank}${this.job && `: ${this.job}`}`;
  }

  private letGo(): void {
    this.erase?.();
    this.view?.send({ action: "close" });
    this.view?.close();
    if (this.view) this.views.release(this.view, this);
    this.view = this.erase = null;
  }
}
