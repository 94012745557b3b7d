// The user's jobs, as the current notebook's kernel sees them.

import { signalToPromise } from "@jupyterlab/coreutils";
import type { INotebookTracker } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { type Beat, Freshness } from "../../dbgext/views/static/freshness.js";
import { Channel, CONNECTION_LOST, hasGone, reconnectIfLost, SIGN_OF_LIFE } from "./kernel";
import { findSubshell } from "./subshell";

const VERSION = 1;
const MOST_KEPT = 4;

export interface Tile {
  rank: number;
  count: number;
  label: string;
  role: string;
  sign: string;
  detail: string;
}

/** The verdict on a job that has ended. It is empty until then. */
export interface Outcome {
  state?: string;
  summary?: string;
}

export interface Job {
  name: string;
  size: number;
  state: string;
  summary: string;
  restarts: number;
  demo?: boolean;
  paused?: boolean;
  last_seen?: string;
  outcome?: Outcome;
  hosts: { label: string; tiles: Tile[] }[];
}

interface Update {
  ping?: boolean;
  beat?: Beat;
  version: number;
  jobs: Job[];
  more: number;
  problem?: string;
}

export type Phase = "no-kernel" | "connecting" | "busy" | "restarting" | "failed" | "ready";

export const NOTICES: Record<Phase, string> = {
  "no-kernel": "dbgext finds your jobs through a notebook's kernel. Open a notebook, or start its kernel.",
  connecting: "Looking for your jobs…",
  busy: "The kernel is busy. Your jobs show when its cell has finished.",
  restarting: "The kernel is restarting…",
  failed: "",
  ready: "No live job. Start one with: dbgext run -- torchrun …",
};

/** `jobs` is the last listing, which stays when there is no newer one. `freshness` says whether it still holds. */
export class Feed {
  readonly freshness = new Freshness();
  readonly changed = new Signal<this, void>(this);
  phase: Phase = "no-kernel";
  problem = "";
  jobs: Job[] = [];
  more = 0;

  private isWanted = false; // Nothing runs in a kernel until the user has opened the panel.
  private isVisible = false;
  private hasBeats = false;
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
    return this.phase === "ready" ? this.jobs.filter((job) => job.state !== "ended") : [];
  }

  endDemo(name: string): void {
    this.channel?.send({ end_demo: name });
  }

  retry(): void {
    reconnectIfLost(this.kernel);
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
    } else if (kernel.connectionStatus !== "connected") {
      this.freshness.interrupt(CONNECTION_LOST);
    }
  }

  private async connect(kernel: Kernel.IKernelConnection): Promise<void> {
    // The kernel closes a feed that it has not heard from, as after the laptop's sleep.
    const reopen = () => setTimeout(() => this.channel === channel && this.retry(), 2000);
    const channel: Channel<Update> = new Channel<Update>(kernel, (update) => this.take(update), reopen);
    this.channel = channel;
    this.hasBeats = false;
    try {
      const mustWait = (await findSubshell(kernel)) === null && kernel.status === "busy";
      if (this.channel !== channel) return;
      if (mustWait) this.show("busy");
      await channel.open("dbgext.jobs", {});
      channel.send({ visible: this.isVisible });
    } catch (error) {
      if (this.channel === channel) this.show("failed", (error as Error).message);
    }
  }

  private take(update: Update): void {
    this.hasBeats ||= update.beat !== undefined;
    if (update.beat) {
      this.hear(update.beat);
    } else if (update.ping) {
      this.channel?.send({});
    } else if (update.version !== VERSION) {
      this.show("failed", "The kernel has another version of dbgext than JupyterLab. Install the same in both.");
    } else if (update.problem) {
      this.show("ready", update.problem);
    } else {
      this.list(update);
    }
  }

  /** Until this channel's first listing, a beat says nothing of the jobs on show, unless that listing is overdue. */
  private hear(beat: Beat): void {
    if (this.problem) return;
    if (this.phase === "ready" || beat.age > beat.overdue_at) this.freshness.hear(beat);
    else this.freshness.expect();
  }

  /** A kernel lists only the ends that it saw itself, so those that another saw are kept here. */
  private list({ jobs, more }: Update): void {
    const isListed = (name: string) => jobs.some((job) => job.name === name);
    const ended = this.jobs.filter((job) => job.state === "ended" && !isListed(job.name));
    this.jobs = [...jobs, ...ended.slice(0, MOST_KEPT)];
    this.more = more;
    if (!this.hasBeats) this.freshness.hear(SIGN_OF_LIFE);
    this.show("ready");
  }

  private drop(phase: Phase): void {
    this.channel?.close();
    this.channel = null;
    this.show(phase);
  }

  private show(phase: Phase, problem = ""): void {
    if (problem) this.freshness.interrupt({ reason: problem, remedy: "reconnect" });
    else if (phase === "connecting") this.freshness.expect();
    else if (phase !== "ready") this.freshness.interrupt({ reason: NOTICES[phase] });
    Object.assign(this, { phase, problem });
    this.changed.emit();
  }
}
