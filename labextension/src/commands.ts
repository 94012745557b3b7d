// The commands behind the panel's buttons, the palette and the launcher.

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { MainAreaWidget, Notification } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { type ReadonlyPartialJSONObject, UUID } from "@lumino/coreutils";
import { insertAndRun, magic } from "./cells";
import { ConsoleTab } from "./console";
import type { Feed } from "./feed";
import { ranksIcon } from "./icon";
import type { JobsPanel } from "./panel";
import { Cancelled, chooseJob, chooseRank, type Target } from "./targets";
import type { Views } from "./views";

const CELL_VERBS = {
  diagnose: "Diagnose the Job",
  stacks: "Show Stacks",
  heatmap: "Show the Heatmap of Collectives",
  dashboard: "Show the Dashboard",
  watch: "Watch the Job for Hangs",
};

/** Returns the commands' ids. */
export function addCommands(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  feed: Feed,
  panel: JobsPanel,
  views: Views,
): string[] {
  const ids: string[] = [];
  const tabs = new Set<MainAreaWidget<ConsoleTab>>();

  function add(name: string, label: string, execute: (target: Target) => unknown): void {
    ids.push(`dbgext:${name}`);
    app.commands.addCommand(`dbgext:${name}`, {
      label: (args) => (args.isLauncher ? "Debug a Hang" : label),
      caption: label,
      icon: (args) => (args.isLauncher ? ranksIcon : undefined),
      describedBy: { args: { type: "object", properties: { job: { type: "string" }, rank: { type: "integer" } } } },
      execute: async (args: ReadonlyPartialJSONObject) => {
        try {
          await execute(args);
        } catch (error) {
          if (error instanceof Cancelled) return;
          Notification.error(`dbgext: ${(error as Error).message}`, { autoClose: 8000 });
        }
      },
    });
  }

  async function newNotebook(): Promise<NotebookPanel> {
    const kernelName = feed.kernel?.name ?? app.serviceManager.kernelspecs.specs?.default;
    const notebook = await app.commands.execute("notebook:create-new", { kernelName });
    if (!notebook) throw new Error("Open a notebook first.");
    await notebook.context.ready;
    return notebook;
  }

  async function runInCell(line: string): Promise<void> {
    const notebook = notebooks.currentWidget ?? (await newNotebook());
    app.shell.activateById(notebook.id);
    await insertAndRun(notebook, line);
  }

  function openConsole(job: string, rank: number): void {
    let tab = [...tabs].find(({ content }) => content.job === job && content.rank === rank);
    tab?.content.reopen();
    if (!tab) {
      const made = new MainAreaWidget({ content: new ConsoleTab(job, rank, views) });
      Object.assign(made.title, { icon: ranksIcon });
      made.id = `dbgext-console-${UUID.uuid4()}`;
      made.disposed.connect(() => tabs.delete(made));
      const sibling = [...tabs][0];
      // Notebook 7 has room for one document only.
      const area = app.name === "Jupyter Notebook" ? "right" : "main";
      app.shell.add(made, area, sibling ? { ref: sibling.id, mode: "tab-after" } : { mode: "split-bottom" });
      tabs.add(made);
      tab = made;
    }
    app.shell.activateById(tab.id);
  }

  add("show", "Show Distributed Jobs", () => app.shell.activateById(panel.id));
  for (const [verb, label] of Object.entries(CELL_VERBS)) {
    add(verb, label, async (target) => runInCell(magic(verb, await chooseJob(feed, target), target.rank)));
  }
  add("pdb", "Open pdb in a Cell…", async (target) => {
    const job = await chooseJob(feed, target);
    await runInCell(magic("pdb", job, await chooseRank(feed, { ...target, job })));
  });
  add("console", "Open pdb in a Tab…", async (target) => {
    const job = await chooseJob(feed, target);
    openConsole(job ?? "", await chooseRank(feed, { ...target, job }));
  });

  let isDemoStarting = false; // A double click is one wish.
  add("demo", "Start a Demo Job That Hangs", async () => {
    if (isDemoStarting) return;
    isDemoStarting = true;
    try {
      const notebook = await newNotebook();
      app.shell.activateById(panel.id);
      for (const verb of ["demo", "dashboard"]) await insertAndRun(notebook, magic(verb));
    } finally {
      isDemoStarting = false;
    }
  });
  add("end-demo", "End the Demo Job", async (target) => {
    const job = await chooseJob(feed, target, (each) => Boolean(each.demo));
    if (!job) throw new Error("No demo is running.");
    feed.endDemo(job);
  });
  return ids;
}
