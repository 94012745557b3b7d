// Drawing a view in an output. The dashboard and the console are the widgets' own code.

import pdb from "../../dbgext/views/static/console.js";
import dashboard from "../../dbgext/views/static/dashboard.js";
import { showFreshness } from "../../dbgext/views/static/freshness.js";
import { element } from "./dom";
import type { RemoteView } from "./remote";
import type { Views } from "./views";

type Model = ReturnType<RemoteView["model"]>;
export type Erase = () => void;

/** Call it once the view is known. */
export function draw(view: RemoteView, node: HTMLElement, views: Views, rerun: () => void): Erase {
  const model = view.model({ rerun });
  node.append(element("style", "", view.state.style as string));
  if (view.state.kind === "watch") return drawWatch(model, node);
  if (view.state.kind === "console") return pdb.render({ model, el: node });

  const eraseBoard = dashboard.render({ model, el: node });
  const slot = node.appendChild(element("div", ""));
  let ownConsole: RemoteView | null = null;
  let eraseConsole: Erase | null = null;
  const update = () => {
    const id = view.state.console as string;
    slot.hidden = view.state.tab !== "console";
    if (id && !ownConsole) {
      ownConsole = views.hold({ id, kind: "console" }, view.notebook, slot, view.address.id);
      ownConsole.changed.connect(update);
    }
    if (ownConsole?.isKnown) eraseConsole ??= draw(ownConsole, slot, views, rerun);
  };
  view.changed.connect(update);
  update();
  return () => {
    view.changed.disconnect(update);
    ownConsole?.changed.disconnect(update);
    eraseBoard();
    eraseConsole?.();
    if (ownConsole) views.release(ownConsole, slot);
  };
}

function drawWatch(model: Model, node: HTMLElement): Erase {
  const root = element("div", "dbgext dbgext-watch tex2jax_ignore mathjax_ignore");
  const log = element("div", "");
  log.dataset.fades = "";
  const { age, notice, stop } = showFreshness(model, root);
  const update = () => {
    log.innerHTML = model.get("html") as string; // From the kernel's templates, which escape what the job supplies.
  };
  root.append(notice, age, log);
  node.append(root);
  model.on("change:html", update);
  update();
  return () => {
    model.off("change:html", update);
    stop();
  };
}
