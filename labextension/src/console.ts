// pdb in a dockable tab. It is the notebook widget's own view, on a comm of its own.

import type { Kernel } from "@jupyterlab/services";
import type { JSONObject } from "@lumino/coreutils";
import { Widget } from "@lumino/widgets";
import view from "../../dbgext/views/static/console.js";
import { Channel } from "./kernel";

interface Update {
  state?: JSONObject;
  message?: JSONObject;
}

export class ConsoleTab extends Widget {
  private state: JSONObject;
  private listeners = new Map<string, (message?: JSONObject) => void>();
  private channel: Channel<Update> | null = null;

  constructor(
    readonly job: string,
    rank: number,
    private findKernel: () => Kernel.IKernelConnection | null,
  ) {
    super();
    this.addClass("dbgext-console-tab");
    this.state = { rank, world_size: rank + 1, transcript: "", history: [], mode: "closed", warning: "", view: {} };
    const model = {
      get: (name: string) => this.state[name],
      on: (event: string, listener: () => void) => this.listeners.set(event, listener),
      off: (event: string) => this.listeners.delete(event),
      send: (message: JSONObject) => this.send(message),
    };
    view.render({ model, el: this.node });
    void this.open(rank);
  }

  get rank(): number {
    return this.state.rank as number;
  }

  reopen(): void {
    if (this.state.mode === "closed") this.send({ action: "open", rank: this.rank });
  }

  /** Closing the console resumes the rank. */
  override dispose(): void {
    this.channel?.close();
    super.dispose();
  }

  protected override onActivateRequest(): void {
    this.node.querySelector("textarea")?.focus();
  }

  private send(message: JSONObject): void {
    if (this.channel?.isOpen) this.channel.send(message);
    else if (message.action === "open") void this.open(message.rank as number);
  }

  private async open(rank: number): Promise<void> {
    const close = (warning: string) => this.take({ state: { mode: "closed", ready: false, warning } });
    this.take({ state: { rank, mode: "breaking", ready: false, warning: "" } });
    try {
      const kernel = this.findKernel();
      if (!kernel) throw new Error("A console needs a notebook with a running kernel.");
      const onClose = () => this.state.mode !== "closed" && close("The kernel has gone, so the rank resumes.");
      this.channel = new Channel<Update>(kernel, (update) => this.take(update), onClose);
      await this.channel.open("dbgext.console", { job: this.job, rank });
    } catch (error) {
      close((error as Error).message);
    }
  }

  private take({ state = {}, message }: Update): void {
    Object.assign(this.state, state);
    this.title.label = `pdb ${this.rank}${this.job && `: ${this.job}`}`;
    for (const name of Object.keys(state)) this.listeners.get(`change:${name}`)?.();
    if (message) this.listeners.get("msg:custom")?.(message);
  }
}
