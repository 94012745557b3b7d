// What the notebooks' watchers report, with what they reported while no page listened.

import type { Outcome } from "./feed";
import type { Notices, WatchEvent } from "./notices";
import type { RemoteView } from "./remote";
import type { Views } from "./views";

interface Numbered extends WatchEvent {
  number: number;
  clock: string;
}

const MISSED: Record<string, string> = {
  hung: "hung",
  diverged: "diverged",
  recovered: "recovered",
  restarted: "restarted",
  paused: "paused",
  lost: "was lost",
  ended: "ended",
};
const MOST_MISSED = 4; // A notification shows 140 characters.

export function followWatches(views: Views, notices: Notices): void {
  const heard = new WeakMap<RemoteView, number>();

  function catchUp(view: RemoteView, events: Numbered[]): void {
    const state = view.state.job_state;
    const isWrong = state === "hung" || state === "diverged";
    const standing = isWrong ? events.filter((event) => event.kind === state).at(-1) : undefined;
    const missed = events
      .filter((event) => event.number > (view.state.told as number) && event !== standing && event.kind in MISSED)
      .slice(-MOST_MISSED)
      .map((event) => `${MISSED[event.kind]} at ${event.clock.slice(-8)}`);
    if (missed.length) notices.warn(view.job, `while this page was away, it ${missed.join(", ")}.`, view.notebook);
    if (standing) notices.report(view.job, standing, view.notebook);
  }

  /** A watch outlives its notebook's tab, but not its kernel. */
  function loseSight({ job, notebook }: RemoteView): void {
    notices.withdrawHang(job);
    if (!notebook.isDisposed) notices.warn(job, "no longer watched, since the kernel has gone.", notebook);
  }

  views.changed.connect((_, view) => {
    if (view.address.kind !== "watch" || !view.isKnown) return;
    const events = view.state.notices as unknown as Numbered[];
    const [earlier, latest] = [heard.get(view), events.at(-1)?.number ?? 0];
    if (view.ending || view.notebook.isDisposed) {
      if (heard.delete(view) && events.at(-1)?.kind !== "stopped") loseSight(view);
    } else if (earlier !== latest) {
      heard.set(view, latest);
      if (earlier === undefined) catchUp(view, events);
      else
        for (const event of events.filter(({ number }) => number > earlier))
          notices.report(view.job, event, view.notebook, view.state.outcome as Outcome | undefined);
      view.send({ action: "told", number: latest });
    }
  });
}
