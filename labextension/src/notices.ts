// JupyterLab's notifications. One that says HUNG stands only for as long as a watch says so.

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Outcome } from "./feed";

export interface WatchEvent {
  kind: string;
  text: string;
}

const ENDS_OF_A_HANG = ["hung", "recovered", "restarted", "lost", "stopped"];

export class Notices {
  private hangs = new Map<string, string>();
  private ended = new Set<string>(); // Each of several views sees the same end.

  constructor(private app: JupyterFrontEnd) {}

  report(job: string, { kind, text }: WatchEvent, notebook: NotebookPanel, outcome?: Outcome): void {
    if (ENDS_OF_A_HANG.includes(kind)) this.withdrawHang(job);
    if (kind === "hung") this.hangs.set(job, Notification.error(`${job}: ${text}`, this.standing(notebook)));
    else if (kind === "diverged") Notification.error(`${job}: ${text}`, this.standing(notebook));
    else if (kind === "recovered") Notification.success(`${job}: ${text}`, { autoClose: 8000 });
    else if (kind === "lost") this.warn(job, text, notebook);
    else if (kind === "ended") this.reportEnd(job, outcome ?? { summary: text });
  }

  reportEnd(job: string, outcome?: Outcome): void {
    this.withdrawHang(job);
    const type = ["hung", "failed", "diverged"].includes(outcome?.state ?? "") ? "error" : "info";
    const text = `${job}: ${outcome?.summary ?? "ENDED: all ranks have exited."}`;
    if (!this.ended.has(job)) Notification.emit(text, type, { autoClose: false });
    this.ended.add(job);
  }

  /** A job of that name runs again, so its next end is news. */
  forgetEnd(job: string): void {
    this.ended.delete(job);
  }

  warn(job: string, text: string, notebook: NotebookPanel): void {
    Notification.warning(`${job}: ${text}`, this.standing(notebook));
  }

  withdrawHang(job: string): void {
    const id = this.hangs.get(job);
    if (id) Notification.dismiss(id); // With no id, it would dismiss everyone's.
    this.hangs.delete(job);
  }

  private standing(notebook: NotebookPanel) {
    const show = () => this.app.shell.activateById(notebook.id);
    return { autoClose: false as const, actions: [{ label: "Show", callback: show }] };
  }
}
