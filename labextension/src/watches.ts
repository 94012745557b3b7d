// What the notebooks' watchers report. It rides on their outputs, so no code has to run in a kernel to hear it.

import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { hasGone } from "./kernel";

export interface WatchEvent {
  kind: string;
  job: string;
  text: string;
  notebook: NotebookPanel;
}

const STATES: Record<string, string> = {
  watching: "watched",
  hung: "hung",
  recovered: "watched",
  restarted: "watched",
  lost: "lost",
};

export class Watches {
  readonly changed = new Signal<this, void>(this);
  readonly reported = new Signal<this, WatchEvent>(this);
  readonly jobs = new Map<string, { state: string; notebook: NotebookPanel }>();

  constructor(notebooks: INotebookTracker) {
    notebooks.widgetAdded.connect((_, notebook) => {
      notebook.sessionContext.iopubMessage.connect((_, message) => {
        const event = KernelMessage.isUpdateDisplayDataMsg(message) && message.content.metadata.dbgext;
        if (event) this.take({ ...(event as unknown as WatchEvent), notebook });
      });
      notebook.sessionContext.statusChanged.connect((_, status) => hasGone(status) && this.forget(notebook));
      notebook.sessionContext.kernelChanged.connect(() => this.forget(notebook));
      notebook.disposed.connect(() => this.forget(notebook));
    });
  }

  private take(event: WatchEvent): void {
    const state = STATES[event.kind];
    if (state) this.jobs.set(event.job, { state, notebook: event.notebook });
    if (event.kind === "stopped") this.jobs.delete(event.job);
    this.reported.emit(event);
    this.changed.emit();
  }

  private forget(notebook: NotebookPanel): void {
    for (const [name, job] of this.jobs) if (job.notebook === notebook) this.jobs.delete(name);
    this.changed.emit();
  }
}
