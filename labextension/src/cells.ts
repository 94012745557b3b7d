// Putting cells and outputs into notebooks.

import { type Cell, CodeCell } from "@jupyterlab/cells";
import { type INotebookTracker, type Notebook, NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import type { IOutputModel } from "@jupyterlab/rendermime";
import { REGISTRATION } from "./kernel";

// The registry's own rule. A magic would expand `$x` and `{x}` in anything else, and a newline would start code.
const JOB_NAME = /^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}$/;
const DRAWING_MS = 10_000;

export function magic(verb: string, job?: string, rank?: number): string {
  if (job !== undefined && !JOB_NAME.test(job)) throw new Error("That is not the name of a job.");
  if (rank !== undefined && !(Number.isSafeInteger(rank) && rank >= 0)) throw new Error("That is not a rank.");
  const words = [`%dist_${verb}`];
  if (job !== undefined) words.push("--job", job);
  if (rank !== undefined) words.push(verb === "pdb" ? "--rank" : "--ranks", String(rank));
  return words.join(" ");
}

/** Below the active cell, or in it if it is empty. */
export async function insertAndRun(panel: NotebookPanel, line: string): Promise<void> {
  await panel.sessionContext.ready;
  const notebook = panel.content;
  const isLoaded = notebook.widgets.some((cell) => /^%(re)?load_ext dbgext/m.test(cell.model.sharedModel.source));
  // That cell may not have been run in this kernel.
  if (isLoaded) panel.sessionContext.session?.kernel?.requestExecute(REGISTRATION).done.catch(() => undefined);
  const isEmpty = notebook.activeCell?.model.type === "code" && !notebook.activeCell.model.sharedModel.source;
  if (!isEmpty) {
    const index = notebook.activeCellIndex + 1;
    notebook.model?.sharedModel.insertCell(index, { cell_type: "code", metadata: { trusted: true } });
    notebook.activeCellIndex = index;
  }
  notebook.deselectAll();
  notebook.activeCell?.model.sharedModel.setSource(isLoaded ? line : `%load_ext dbgext\n${line}`);
  const cell = notebook.activeCell;
  if (!cell) return;
  await notebook.scrollToCell(cell, "start");
  await NotebookActions.run(notebook, panel.sessionContext);
  // Only its output has made room to bring the cell to the top. A user who has moved on is left alone.
  if (notebook.activeCell === cell) await reveal(notebook, cell);
}

/** A figure or a widget is drawn some time after its cell has run, so this follows the cell while it grows. */
async function reveal(notebook: Notebook, cell: Cell): Promise<void> {
  await notebook.scrollToCell(cell, "start");
  const growth = new ResizeObserver(() => cell.node.scrollIntoView({ block: "start" }));
  growth.observe(cell.node);
  const leave = () => growth.disconnect();
  for (const name of ["wheel", "pointerdown", "keydown"])
    document.addEventListener(name, leave, { once: true, capture: true });
  setTimeout(leave, DRAWING_MS);
}

/** dbgext is loaded first, since the cell that loads it may not have been run in this kernel. */
export async function rerunCellOf(panel: NotebookPanel, output: Node): Promise<void> {
  const notebook = panel.content;
  const index = notebook.widgets.findIndex((cell) => cell.node.contains(output));
  if (index < 0) return;
  panel.sessionContext.session?.kernel?.requestExecute(REGISTRATION).done.catch(() => undefined);
  notebook.activeCellIndex = index;
  notebook.deselectAll();
  await NotebookActions.run(notebook, panel.sessionContext);
}

export function outputsOf(panel: NotebookPanel): IOutputModel[] {
  return panel.content.widgets.flatMap((cell) => {
    if (!(cell instanceof CodeCell)) return [];
    const { outputs } = cell.model;
    return Array.from({ length: outputs.length }, (_, index) => outputs.get(index));
  });
}

/** The dashboard's Pin button. The kernel's own way to add an output does not survive a reload of the page. */
export function acceptPins(notebooks: INotebookTracker): void {
  notebooks.widgetAdded.connect((_, { content }) => {
    content.node.addEventListener("dbgext-pin", (event) => {
      const cell = content.widgets.find((each) => each.node.contains(event.target as Node));
      if (!(cell instanceof CodeCell)) return;
      cell.model.outputs.add({ output_type: "display_data", data: (event as CustomEvent).detail, metadata: {} });
      event.preventDefault();
    });
  });
}
