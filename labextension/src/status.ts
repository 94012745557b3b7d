// The status bar's item: the worst state among the jobs that are listed or watched.

import { Widget } from "@lumino/widgets";
import { button } from "./dom";
import type { Feed } from "./feed";
import type { Watches } from "./watches";

const WORST_FIRST = ["hung", "lost", "slow", "unknown", "healthy", "watched"];

export function statusItem(feed: Feed, watches: Watches, onClick: () => void): Widget {
  const node = button("status", "dbgext-status", onClick, "dbgext");
  node.title = "Show distributed jobs";
  const update = () => {
    const states = new Map([...watches.jobs].map(([name, job]) => [name, job.state]));
    for (const job of feed.jobs) states.set(job.name, job.state);
    const inState = (state: string) => [...states.keys()].filter((name) => states.get(name) === state);
    const worst = WORST_FIRST.find((state) => inState(state).length);
    const names = worst ? inState(worst) : [];
    node.textContent = worst ? `dbgext: ${names.length > 1 ? `${names.length} jobs` : names[0]} ${worst}` : "dbgext";
    node.dataset.state = worst ?? "";
  };
  feed.changed.connect(update);
  watches.changed.connect(update);
  return new Widget({ node });
}
