// All views that this page follows. It remembers them through a reload, which outputs that were not saved do not survive.

import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";
import { UUID } from "@lumino/coreutils";
import { Signal } from "@lumino/signaling";
import { outputsOf } from "./cells";
import { type Address, RemoteView, VIEW_TYPE } from "./remote";

const STORAGE_KEY = "dbgext:views";

interface Memo extends Address {
  kernel: string;
  output: string; // The id of the view whose output showed it.
  job: string;
  rank: number;
}

export class Views {
  readonly changed = new Signal<this, RemoteView>(this);
  /** A console from before the reload that no output shows. `openConsole` takes it up. */
  readonly orphaned = new Signal<this, { job: string; rank: number }>(this);

  private held = new Map<RemoteView, { users: Set<unknown>; output: string }>();
  private earlier: Memo[] = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");
  private orphans: { memo: Memo; notebook: NotebookPanel }[] = [];

  constructor(private notebooks: INotebookTracker) {
    notebooks.widgetAdded.connect((_, notebook) => {
      void this.recall(notebook);
      notebook.sessionContext.iopubMessage.connect((_, message) => {
        const address = KernelMessage.isUpdateDisplayDataMsg(message) && message.content.data[VIEW_TYPE];
        if (address) this.hold(address as unknown as Address, notebook, this);
      });
      notebook.disposed.connect(() => {
        for (const view of this.all) if (view.notebook === notebook) this.release(view, this);
      });
    });
    window.addEventListener("pagehide", () => this.remember());
  }

  get all(): RemoteView[] {
    return [...this.held.keys()];
  }

  /** A watch is held until its end in any case: it must be heard even if its output is cleared. */
  hold(address: Address, notebook: NotebookPanel, user: unknown, output = address.id): RemoteView {
    const isIt = (each: RemoteView) => each.address.id === address.id && each.notebook.context === notebook.context;
    const view = this.all.find(isIt) ?? this.add(new RemoteView(address, notebook), output);
    this.held.get(view)?.users.add(user);
    return view;
  }

  release(view: RemoteView, user: unknown): void {
    const users = this.held.get(view)?.users;
    if (!users?.delete(user) || users.size) return;
    this.held.delete(view);
    view.dispose();
    this.changed.emit(view);
  }

  /** In the current notebook's kernel. Null if there is no notebook. */
  openConsole(job: string, rank: number, user: unknown): RemoteView | null {
    const orphan = this.orphans.find(({ memo }) => memo.job === job && memo.rank === rank);
    this.orphans = this.orphans.filter((each) => each !== orphan);
    if (orphan) return this.hold(orphan.memo, orphan.notebook, user);
    const notebook = this.notebooks.currentWidget;
    if (!notebook) return null;
    const address = { id: UUID.uuid4(), kind: "console" };
    this.add(new RemoteView(address, notebook, { job, rank }), address.id);
    return this.hold(address, notebook, user);
  }

  private add(view: RemoteView, output: string): RemoteView {
    this.held.set(view, { users: new Set(view.address.kind === "watch" ? [this] : []), output });
    view.changed.connect(() => {
      this.changed.emit(view);
      if (isOver(view)) this.release(view, this);
    });
    return view;
  }

  private remember(): void {
    const memos = [...this.held]
      .filter(([view]) => view.address.kind !== "dashboard" && view.isKnown && !isOver(view))
      .map(([view, { output }]) => {
        const { address, kernel, job, state } = view;
        return { id: address.id, kind: address.kind, kernel: kernel?.id, output, job, rank: state.rank };
      });
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(memos));
  }

  private async recall(notebook: NotebookPanel): Promise<void> {
    await Promise.all([notebook.context.ready, notebook.sessionContext.ready]);
    const kernel = notebook.sessionContext.session?.kernel?.id;
    const own = this.earlier.filter((memo) => memo.kernel === kernel);
    this.earlier = this.earlier.filter((memo) => memo.kernel !== kernel);
    const shown = outputsOf(notebook).map((output) => (output.data[VIEW_TYPE] as unknown as Address | undefined)?.id);
    for (const memo of own) {
      if (memo.kind === "watch") {
        this.hold(memo, notebook, this);
      } else if (!shown.includes(memo.output)) {
        this.orphans.push({ memo, notebook });
        this.orphaned.emit({ job: memo.job, rank: memo.rank });
      }
    }
  }
}

function isOver(view: RemoteView): boolean {
  return Boolean(view.ending || view.freshness.halt?.is_last);
}
