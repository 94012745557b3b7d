import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, Notification } from "@jupyterlab/apputils";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { showStacksOnClick } from "../../dbgext/views/static/heatmap.js";
import { acceptPins } from "./cells";
import { addCommands } from "./commands";
import { Feed } from "./feed";
import { ranksIcon } from "./icon";
import { JobsPanel } from "./panel";
import { statusItem } from "./status";
import { Watches } from "./watches";

function notifyOfHangs(app: JupyterFrontEnd, watches: Watches): void {
  const standing = new Map<string, string>();
  watches.reported.connect((_, { kind, job, text, notebook }) => {
    if (kind === "hung") {
      const show = () => app.shell.activateById(notebook.id);
      const actions = [{ label: "Show", callback: show }];
      standing.set(job, Notification.error(`${job}: ${text}`, { autoClose: false, actions }));
    } else if (kind === "recovered") {
      const id = standing.get(job);
      if (id) Notification.dismiss(id); // With no id, it would dismiss everyone's.
      Notification.success(`${job}: ${text}`, { autoClose: 8000 });
    }
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "dbgext:plugin",
  description: "Finds the rank and line at fault in a distributed PyTorch job.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILauncher, IStatusBar, ILayoutRestorer],
  activate(
    app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    palette: ICommandPalette | null,
    launcher: ILauncher | null,
    statusBar: IStatusBar | null,
    restorer: ILayoutRestorer | null,
  ) {
    const feed = new Feed(notebooks);
    const watches = new Watches(notebooks);
    const panel = new JobsPanel(feed, (name, args) => void app.commands.execute(`dbgext:${name}`, args));
    Object.assign(panel.title, { icon: ranksIcon, caption: "Distributed Jobs" });
    app.shell.add(panel, "left", { rank: 250 });
    restorer?.add(panel, panel.id);

    for (const command of addCommands(app, notebooks, feed, panel)) palette?.addItem({ command, category: "dbgext" });
    launcher?.add({ command: "dbgext:demo", args: { isLauncher: true }, category: "Other", rank: 10 });
    const item = statusItem(feed, watches, () => app.shell.activateById(panel.id));
    statusBar?.registerStatusItem("dbgext:status", { item, align: "left", rank: 10 });
    notifyOfHangs(app, watches);
    acceptPins(notebooks);
    showStacksOnClick(document.body, (job: string, rank: number) => ({
      [`Open pdb on rank ${rank}`]: () => app.commands.execute("dbgext:console", { job, rank }),
      "Its stack now": () => app.commands.execute("dbgext:stacks", { job, rank }),
    }));
  },
};

export default plugin;
