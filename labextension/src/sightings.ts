// What each live view says of a job's state. The status bar sums these up, and a change to "ended" is announced.

import type { Freshness } from "../../dbgext/views/static/freshness.js";
import type { Feed, Outcome } from "./feed";
import type { Notices } from "./notices";
import type { Views } from "./views";

export interface Sighting {
  job: string;
  state: string;
  freshness: Freshness;
  outcome?: Outcome;
}

export function sightings(feed: Feed, views: Views): Sighting[] {
  const listed = feed.jobs.flatMap((job) => {
    const states = job.paused ? [job.state, "paused"] : [job.state];
    return states.map((state) => ({ job: job.name, state, freshness: feed.freshness, outcome: job.outcome }));
  });
  const shown = views.all.map(({ job, state, freshness }) => ({
    job,
    state: state.job_state as string,
    freshness,
    outcome: state.outcome as Outcome | undefined,
  }));
  // "watched" says less than the panel's verdict, where there is one.
  const isListed = (job: string) => feed.freshness.isLive && listed.some((sighting) => sighting.job === job);
  return [...listed, ...shown.filter(({ job, state }) => state && !(state === "watched" && isListed(job)))];
}

export function announceEnds(feed: Feed, views: Views, notices: Notices): void {
  const hadEnded = new WeakMap<Freshness, Map<string, boolean>>(); // By view, and then by job.
  const compare = () => {
    for (const { job, state, freshness, outcome } of sightings(feed, views)) {
      const own = hadEnded.get(freshness) ?? new Map<string, boolean>();
      const [earlier, hasEnded] = [own.get(job), state === "ended"];
      if (state === "unknown" && earlier === undefined) continue; // It has not asked the job yet.
      hadEnded.set(freshness, own.set(job, hasEnded));
      if (hasEnded && earlier === false) notices.reportEnd(job, outcome);
      if (!hasEnded && earlier !== false) notices.forgetEnd(job);
    }
  };
  feed.changed.connect(compare);
  views.changed.connect(compare);
}
