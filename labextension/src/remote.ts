// The page's end of a view in the kernel (dbgext/views/live_view.py): its traits, and whether they are still live.

import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import type { JSONObject } from "@lumino/coreutils";
import { Signal } from "@lumino/signaling";
import { type Beat, Freshness, type Remedies } from "../../dbgext/views/static/freshness.js";
import { Channel, CONNECTION_LOST, hasGone, reconnectIfLost, SIGN_OF_LIFE } from "./kernel";

export const VIEW_TYPE = "application/vnd.dbgext.view.v1+json";

/** What an output holds under that type. */
export interface Address {
  id: string;
  kind: string;
}

interface Update {
  state?: JSONObject;
  message?: JSONObject;
}

type Listener = (message?: JSONObject) => void;

const GONE = "The kernel has gone, so this view has ended.";
const CONSOLE_GONE = "The kernel has gone, so this console has ended and the rank resumes.";

export class RemoteView {
  readonly changed = new Signal<this, void>(this);
  readonly freshness = new Freshness();
  readonly state: JSONObject = {};
  /** The kernel no longer has it, or has closed it on purpose. */
  ending: "gone" | "closed" | null = null;

  private channel: Channel<Update> | null = null;
  private listeners = new Map<string, Set<Listener>>();

  /** With `opening`, it opens a new console under this address. */
  constructor(
    readonly address: Address,
    readonly notebook: NotebookPanel,
    private opening: JSONObject | null = null,
  ) {
    const session = notebook.sessionContext;
    session.kernelChanged.connect(this.reconnect, this);
    session.connectionStatusChanged.connect(this.follow, this);
    session.statusChanged.connect(this.onStatus, this);
    this.follow();
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.notebook.sessionContext.session?.kernel ?? null;
  }

  get job(): string {
    return (this.state.job ?? "") as string;
  }

  /** Whether the kernel has sent all of its traits. */
  get isKnown(): boolean {
    return "kind" in this.state;
  }

  /** As much of an anywidget model as the views use. */
  model(remedies: Remedies = {}) {
    const listenersOf = (event: string) => {
      if (!this.listeners.has(event)) this.listeners.set(event, new Set());
      return this.listeners.get(event) as Set<Listener>;
    };
    return {
      get: (name: string) => this.state[name],
      on: (event: string, listener: Listener) => listenersOf(event).add(listener),
      off: (event: string, listener: Listener) => listenersOf(event).delete(listener),
      send: (message: JSONObject) => this.send(message),
      freshness: this.freshness,
      remedies: { reconnect: () => this.reconnect(), ...remedies },
    };
  }

  send(message: JSONObject): void {
    this.channel?.send(message);
  }

  /** Shows traits that did not come from the kernel. */
  assume(state: JSONObject): void {
    Object.assign(this.state, state);
    for (const name of Object.keys(state)) this.tell(`change:${name}`);
    this.tell("change");
    this.changed.emit();
  }

  /** Ends the kernel's side too. */
  close(): void {
    this.channel?.close();
  }

  dispose(): void {
    this.channel?.leave();
    Signal.clearData(this);
  }

  private reconnect(): void {
    reconnectIfLost(this.kernel);
    if (this.ending === "gone" && !this.kernel) return;
    if (this.ending === "gone") this.ending = null; // The notebook may have come back to its kernel.
    this.follow();
  }

  private onStatus(): void {
    if (!this.channel) this.follow();
  }

  /** It joins anew after each break, since updates were missed, and another page may have restarted the kernel. */
  private follow(): void {
    const kernel = this.kernel;
    if (this.ending) return;
    if (!kernel || kernel.isDisposed || hasGone(kernel.status)) {
      if (this.channel) this.end("gone");
      else this.freshness.interrupt({ reason: "This notebook has no running kernel." });
    } else if (kernel.connectionStatus === "connected") {
      void this.connect(kernel);
    } else if (this.channel) {
      this.freshness.interrupt(CONNECTION_LOST);
    }
  }

  private async connect(kernel: Kernel.IKernelConnection): Promise<void> {
    const { opening, address } = this;
    this.channel?.leave();
    const onLoss = (isKernelGone: boolean) => this.end(isKernelGone ? "gone" : "closed");
    const channel = new Channel<Update>(kernel, (update) => this.take(update), onLoss);
    this.channel = channel;
    this.freshness.expect();
    try {
      await (opening ? channel.open("dbgext.console", opening, address.id) : channel.join(address.id));
      if (channel.isOpen) this.opening = null;
      channel.send({ action: "join" });
    } catch (error) {
      this.freshness.interrupt({ reason: (error as Error).message, remedy: "reconnect" });
    }
  }

  private take({ state, message }: Update): void {
    const beat = state?.beat as Beat | undefined;
    if (beat && "age" in beat) this.freshness.hear(beat);
    if (state) this.assume(state);
    if (!("beat" in this.state) && !("job" in this.state)) this.freshness.hear(SIGN_OF_LIFE);
    if (message) this.tell("msg:custom", message);
  }

  private end(ending: "gone" | "closed"): void {
    const isConsole = this.address.kind === "console";
    this.channel?.leave();
    this.channel = null;
    this.ending = ending;
    const gone = { reason: isConsole ? CONSOLE_GONE : GONE, remedy: "rerun" } as const;
    this.freshness.interrupt(ending === "gone" ? gone : { reason: "It is closed." });
    this.assume(isConsole ? { mode: "closed", ready: false, job_state: "" } : {});
  }

  private tell(event: string, message?: JSONObject): void {
    for (const listener of this.listeners.get(event) ?? []) listener(message);
  }
}
