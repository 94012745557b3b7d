// The user's jobs, as the current notebook's kernel sees them.

import { signalToPromise } from "@jupyterlab/coreutils";
import type { INotebookTracker } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { Channel, hasGone } from "./kernel";

const VERSION = 1;

export interface Tile {
  rank: number;
  count: number;
  label: string;
  role: string;
  sign: string;
  detail: string;
}

export interface Job {
  name: string;
  size: number;
  state: string;
  summary: string;
  restarts: number;
  demo?: boolean;
  hosts: { label: string; tiles: Tile[] }[];
}

interface Update {
  ping?: boolean;
  version: number;
  jobs: Job[];
  more: number;
  problem?: string;
}

export type Phase = "no-kernel" | "connecting" | "busy" | "restarting" | "failed" | "ready";

export class Feed {
  readonly changed = new Signal<this, void>(this);
  phase: Phase = "no-kernel";
  problem = "";
  jobs: Job[] = [];
  more = 0;

  private isWanted = false; // Nothing runs in a kernel until the user has opened the panel.
  private isVisible = false;
  private channel: Channel<Update> | null = null;

  constructor(private notebooks: INotebookTracker) {
    notebooks.currentChanged.connect(this.follow, this);
    notebooks.widgetAdded.connect((_, { sessionContext }) => {
      sessionContext.kernelChanged.connect(this.follow, this);
      sessionContext.statusChanged.connect(this.follow, this);
      sessionContext.connectionStatusChanged.connect(this.follow, this);
    });
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.notebooks.currentWidget?.sessionContext.session?.kernel ?? null;
  }

  setVisible(isVisible: boolean): void {
    this.isVisible = isVisible;
    this.isWanted ||= isVisible;
    this.channel?.send({ visible: isVisible });
    this.follow();
  }

  /** The live jobs, for a command that the user gives before opening the panel. None, if they cannot be had now. */
  async liveJobs(): Promise<Job[]> {
    this.isWanted = true;
    this.follow();
    while (this.phase === "connecting") await signalToPromise(this.changed);
    return this.jobs.filter((job) => job.state !== "ended");
  }

  endDemo(name: string): void {
    this.channel?.send({ end_demo: name });
  }

  retry(): void {
    this.drop("connecting");
    this.follow();
  }

  private follow(): void {
    const kernel = this.kernel;
    if (!this.isWanted) return;
    if (!kernel || kernel.isDisposed || kernel.status === "dead") {
      this.drop("no-kernel");
    } else if (hasGone(kernel.status)) {
      this.drop("restarting");
    } else if (this.channel?.kernel !== kernel) {
      this.drop("connecting");
      if (kernel.connectionStatus === "connected") void this.connect(kernel);
    }
  }

  private async connect(kernel: Kernel.IKernelConnection): Promise<void> {
    // The kernel closes a feed that it has not heard from, as after the laptop's sleep.
    const reopen = () => setTimeout(() => this.channel === channel && this.retry(), 2000);
    const channel: Channel<Update> = new Channel<Update>(kernel, (update) => this.take(update), reopen);
    this.channel = channel;
    this.show(kernel.status === "busy" && !kernel.supportsSubshells ? "busy" : "connecting");
    try {
      await channel.open("dbgext.jobs", {});
      channel.send({ visible: this.isVisible });
    } catch (error) {
      this.show("failed", (error as Error).message);
    }
  }

  private take(update: Update): void {
    if (update.ping) {
      this.channel?.send({});
    } else if (update.version !== VERSION) {
      this.show("failed", "The kernel has another version of dbgext than JupyterLab. Install the same in both.");
    } else {
      this.show("ready", update.problem, update.jobs, update.more);
    }
  }

  private drop(phase: Phase): void {
    this.channel?.close();
    this.channel = null;
    this.show(phase);
  }

  private show(phase: Phase, problem = "", jobs: Job[] = [], more = 0): void {
    Object.assign(this, { phase, problem, jobs, more });
    this.changed.emit();
  }
}
