import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { showStacksOnClick } from "../../dbgext/views/static/heatmap.js";
import { acceptPins } from "./cells";
import { addCommands } from "./commands";
import { Feed } from "./feed";
import { ranksIcon } from "./icon";
import { Notices } from "./notices";
import { followOldWatches } from "./old-watches";
import { renderViews } from "./output";
import { JobsPanel } from "./panel";
import { announceEnds, sightings } from "./sightings";
import { statusItem } from "./status";
import { Views } from "./views";
import { followWatches } from "./watches";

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
    const views = new Views(notebooks);
    const notices = new Notices(app);
    const panel = new JobsPanel(feed, (name, args) => void app.commands.execute(`dbgext:${name}`, args));
    Object.assign(panel.title, { icon: ranksIcon, caption: "Distributed Jobs" });
    app.shell.add(panel, "left", { rank: 250 });
    restorer?.add(panel, panel.id);

    for (const command of addCommands(app, notebooks, feed, panel, views))
      palette?.addItem({ command, category: "dbgext" });
    launcher?.add({ command: "dbgext:demo", args: { isLauncher: true }, category: "Other", rank: 10 });
    const oldWatches = followOldWatches(notebooks, notices);
    const seen = () => [...sightings(feed, views), ...oldWatches()];
    const item = statusItem(seen, () => app.shell.activateById(panel.id));
    statusBar?.registerStatusItem("dbgext:status", { item, align: "left", rank: 10 });
    renderViews(notebooks, views);
    views.orphaned.connect((_, target) => void app.restored.then(() => app.commands.execute("dbgext:console", target)));
    followWatches(views, notices);
    announceEnds(feed, views, notices);
    acceptPins(notebooks);
    showStacksOnClick(document.body, (job: string, rank: number) => ({
      [`Open pdb on rank ${rank}`]: () => app.commands.execute("dbgext:console", { job, rank }),
      "Its stack now": () => app.commands.execute("dbgext:stacks", { job, rank }),
    }));
  },
};

export default plugin;
