// The watches of a kernel of the first release. They have no view: each event rides on the update of an output.

import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";
import { Freshness } from "../../dbgext/views/static/freshness.js";
import { hasGone, SIGN_OF_LIFE } from "./kernel";
import type { Notices, WatchEvent } from "./notices";
import { VIEW_TYPE } from "./remote";
import type { Sighting } from "./sightings";

const STATES: Record<string, string> = {
  watching: "watched",
  hung: "hung",
  recovered: "watched",
  restarted: "watched",
  lost: "lost",
};

/** Returns a function that gives what they say now. */
export function followOldWatches(notebooks: INotebookTracker, notices: Notices): () => Sighting[] {
  const watches = new Map<string, Sighting & { notebook: NotebookPanel }>();
  const freshness = new Freshness();
  freshness.hear({ ...SIGN_OF_LIFE, has_data: false });

  function take({ job, ...event }: WatchEvent & { job: string }, notebook: NotebookPanel): void {
    const state = STATES[event.kind];
    if (state) watches.set(job, { job, state, freshness, notebook });
    if (event.kind === "stopped") watches.delete(job);
    if (event.kind === "watching") notices.forgetEnd(job);
    notices.report(job, event, notebook);
  }

  notebooks.widgetAdded.connect((_, notebook) => {
    const forget = () => {
      for (const [job, watch] of watches) if (watch.notebook === notebook) watches.delete(job);
    };
    notebook.sessionContext.iopubMessage.connect((_, message) => {
      if (!KernelMessage.isUpdateDisplayDataMsg(message) || VIEW_TYPE in message.content.data) return;
      const event = message.content.metadata.dbgext;
      if (event) take(event as unknown as WatchEvent & { job: string }, notebook);
    });
    notebook.sessionContext.statusChanged.connect((_, status) => hasGone(status) && forget());
    notebook.sessionContext.kernelChanged.connect(forget);
    notebook.disposed.connect(forget);
  });
  return () => [...watches.values()];
}
