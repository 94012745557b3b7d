// The status bar's item: the worst state among the jobs that any view shows, and the age of that knowledge.

import { Widget } from "@lumino/widgets";
import { button } from "./dom";
import type { Sighting } from "./sightings";

const NOT_LIVE = "not live";
const WORST_FIRST = ["hung", "diverged", "lost", "paused", "slow", "unknown", "watched", "healthy", NOT_LIVE, "ended"];
const TICK_MS = 500;

/** A view that has stopped says nothing of the job's present state, unless it stopped because the job has gone. */
function present(sighting: Sighting): Sighting {
  const holds = sighting.freshness.isLive || sighting.state === "ended";
  const isLost = sighting.state === "lost" && !sighting.freshness.halt?.remedy;
  return holds || isLost ? sighting : { ...sighting, state: NOT_LIVE };
}

export function statusItem(sightings: () => Sighting[], onClick: () => void): Widget {
  const node = button("status", "dbgext-status", onClick, "dbgext");
  const update = () => {
    const seen = sightings().map(present);
    const inState = (state: string) => seen.filter((sighting) => sighting.state === state);
    const hasEnded = (job: string) => inState("ended").some((sighting) => sighting.job === job);
    const counted = (state: string) => inState(state).filter(({ job }) => state !== NOT_LIVE || !hasEnded(job));
    const state = WORST_FIRST.find((each) => counted(each).length) ?? "";
    const names = [...new Set(counted(state).map(({ job }) => job))];
    const freshest = counted(state).sort((a, b) => (b.freshness.date ?? 0) - (a.freshness.date ?? 0))[0]?.freshness;
    const isPausedToo = state === "hung" && inState("paused").some(({ job }) => names.includes(job));
    const subject = names.length > 1 ? `${names.length} jobs` : names[0];
    const text = state ? `dbgext: ${subject} ${state}${isPausedToo ? " and paused" : ""}` : "dbgext";
    if (node.textContent !== text) node.textContent = text;
    node.title = `${freshest?.halt?.reason ?? ""} Show distributed jobs`.trim();
    Object.assign(node.dataset, { state, age: freshest?.age ?? "" });
  };
  setInterval(update, TICK_MS);
  return new Widget({ node });
}
