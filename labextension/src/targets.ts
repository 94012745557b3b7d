// Which job and rank a command is about. The panel's buttons say so, and for the palette the user is asked.

import { InputDialog } from "@jupyterlab/apputils";
import type { Feed, Job } from "./feed";

export interface Target {
  job?: string;
  rank?: number;
}

export class Cancelled extends Error {}

/** With no live job, there is no name: the notebook may be connected to dumps. */
export async function chooseJob(feed: Feed, target: Target, fits = (_: Job) => true): Promise<string | undefined> {
  if (target.job !== undefined) return target.job;
  const names = (await feed.liveJobs()).filter(fits).map((job) => job.name);
  if (names.length < 2) return names[0];
  const { value } = await InputDialog.getItem({ title: "Which job?", items: names });
  if (value === null) throw new Cancelled();
  return value;
}

/** It asks until the answer is one of the job's ranks. */
export async function chooseRank(feed: Feed, target: Target): Promise<number> {
  const size = feed.jobs.find((job) => job.name === target.job)?.size || Number.POSITIVE_INFINITY;
  const range = Number.isFinite(size) ? `from 0 to ${size - 1}` : "from 0";
  const isRank = (rank: number) => Number.isSafeInteger(rank) && rank >= 0 && rank < size;
  let rank = target.rank;
  while (rank === undefined || !isRank(rank)) {
    const problem = rank === undefined ? "" : "That is not one of the job's ranks. ";
    const title = `Open pdb${target.job ? ` in ${target.job}` : ""}`;
    const { button, value } = await InputDialog.getNumber({
      title,
      label: `${problem}Give a rank ${range}.`,
      value: 0,
    });
    if (!button.accept) throw new Cancelled();
    rank = value ?? Number.NaN;
  }
  return rank;
}
