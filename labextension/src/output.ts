// The output of a dashboard, a console or a watch: live while its kernel has the view, and else its last state.

import type { DocumentRegistry } from "@jupyterlab/docregistry";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";
import { showFreshness } from "../../dbgext/views/static/freshness.js";
import { outputsOf, rerunCellOf } from "./cells";
import { element } from "./dom";
import { draw, type Erase } from "./drawing";
import { type Address, type RemoteView, VIEW_TYPE } from "./remote";
import { still } from "./still";
import type { Views } from "./views";

const BEFORE_WIDGETS = -20; // ipywidgets takes -10.

export function renderViews(notebooks: INotebookTracker, views: Views): void {
  notebooks.widgetAdded.connect((_, notebook) => {
    // It is safe: an output supplies only an id, and the last state goes through JupyterLab's own renderer.
    const factory = { safe: true, mimeTypes: [VIEW_TYPE], createRenderer: () => new ViewOutput(notebook, views) };
    notebook.content.rendermime.addFactory(factory, BEFORE_WIDGETS);
    // A second tab of an open notebook has drawn its outputs by now.
    for (const output of outputsOf(notebook)) if (VIEW_TYPE in output.data) output.setData({});
  });
}

class ViewOutput extends Widget implements IRenderMime.IRenderer {
  private output: IRenderMime.IMimeModel | null = null;
  private view: RemoteView | null = null;
  private erase: Erase | null = null;
  private isDrawn = false;
  private jobState: unknown;

  constructor(
    private notebook: NotebookPanel,
    private views: Views,
  ) {
    super();
    this.addClass("dbgext-output");
    notebook.context.saveState.connect(this.onSave, this);
  }

  async renderModel(output: IRenderMime.IMimeModel): Promise<void> {
    const address = output.data[VIEW_TYPE] as unknown as Address;
    this.output = output;
    if (this.view?.address.id === address.id) return;
    this.letGo();
    this.view = this.views.hold(address, this.notebook, this);
    this.view.changed.connect(this.onChange, this);
    this.showSaved(this.view, output);
    this.onChange(this.view);
  }

  override dispose(): void {
    this.letGo();
    super.dispose();
  }

  private rerun = () => void rerunCellOf(this.notebook, this.node);

  private onChange(view: RemoteView): void {
    this.node.toggleAttribute("data-ended", view.ending !== null);
    if (view.ending === "closed") {
      // Not now: that disposes of this widget.
      queueMicrotask(() => this.output?.setData({ data: { "text/plain": `The ${view.address.kind} was closed.` } }));
    } else if (view.isKnown && !this.isDrawn) {
      this.erase?.();
      this.node.replaceChildren();
      this.erase = draw(view, this.node, this.views, this.rerun);
      this.isDrawn = true;
    } else if (view.ending === "gone" || (view.state.job_state !== this.jobState && this.showsEvidence(view))) {
      this.keepStill(); // This also marks the notebook as changed, so that it is saved in time.
    }
    this.jobState = view.state.job_state;
  }

  private showsEvidence(view: RemoteView): boolean {
    return ["hung", "ended", "lost"].includes(view.state.job_state as string);
  }

  /** Until the kernel has answered, and for good if it has no such view. */
  private showSaved(view: RemoteView, output: IRenderMime.IMimeModel): void {
    const type = "text/html" in output.data ? "text/html" : "text/plain";
    const saved = this.notebook.content.rendermime.createRenderer(type);
    const frame = element("div", "");
    const { notice, stop } = showFreshness(view.model({ rerun: this.rerun }), frame);
    saved.node.dataset.fades = "";
    frame.append(notice, saved.node);
    this.node.replaceChildren(frame);
    if (type in output.data) void saved.renderModel(output);
    this.erase = () => {
      stop();
      saved.dispose();
    };
  }

  private onSave(_: unknown, state: DocumentRegistry.SaveState): void {
    if (state === "started") this.keepStill();
  }

  /** The widget's part of the output goes: in a saved notebook it could only give "model not found". */
  private keepStill(): void {
    const { view, output, notebook } = this;
    if (!view || !output || !this.isDrawn || notebook.isDisposed) return;
    const { id, kind } = view.address;
    output.setData({ data: { [VIEW_TYPE]: { id, kind }, ...still(this.node, view.freshness.date) } });
  }

  private letGo(): void {
    this.erase?.();
    this.view?.changed.disconnect(this.onChange, this);
    if (this.view) this.views.release(this.view, this);
    this.view = this.erase = null;
    this.isDrawn = false;
  }
}
