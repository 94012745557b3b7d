// Hands a trace from the kernel to a Perfetto tab by postMessage. Nothing is uploaded: Perfetto runs in the browser.

const PING_MS = 100;
const PATIENCE_MS = 60000;

function fetchTrace(model) {
  const request = Math.random().toString(36).slice(2); // Every view of the widget hears every answer.
  const pieces = [];
  return new Promise((resolve, reject) => {
    function receive(message, buffers) {
      if (message.request !== request) return;
      pieces.push(...(buffers ?? []));
      if (!message.error && !message.is_last) return;
      model.off("msg:custom", receive);
      if (message.error) reject(new Error(message.error));
      else resolve(new Blob(pieces).arrayBuffer());
    }
    model.on("msg:custom", receive);
    model.send({ request });
  });
}

// Perfetto drops what it gets before it has loaded, and answers PING once it has.
function whenReady(tab, origin) {
  const deadline = Date.now() + PATIENCE_MS;
  return new Promise((resolve, reject) => {
    function finish(problem) {
      clearInterval(timer);
      window.removeEventListener("message", listen);
      if (problem) reject(new Error(problem));
      else resolve();
    }
    function listen(event) {
      if (event.source === tab && event.origin === origin && event.data === "PONG") finish();
    }
    const timer = setInterval(() => {
      if (tab.closed) finish("The Perfetto tab was closed, or this page may not talk to it. --output saves the trace.");
      else if (Date.now() > deadline) finish(`${origin} did not answer. Give another Perfetto with --perfetto-url.`);
      else tab.postMessage("PING", origin);
    }, PING_MS);
    window.addEventListener("message", listen);
  });
}

function render({ model, el }) {
  const button = document.createElement("button");
  button.className = "jupyter-button";
  button.style.width = "auto";
  button.textContent = "Open in Perfetto";
  const status = document.createElement("span");
  status.setAttribute("role", "status");
  status.style.cssText = "margin-left: 10px; color: var(--jp-ui-font-color2, #666)";
  el.append(button, status);

  button.addEventListener("click", async () => {
    const { href, origin } = new URL(model.get("address"));
    const tab = window.open(href); // At once: browsers allow a new tab only during the click.
    if (!tab) {
      status.textContent = "The browser blocked the new tab. Allow pop-ups for this page, and click again.";
      return;
    }
    status.textContent = "Waiting for Perfetto, and for the kernel to be free…";
    try {
      const [buffer] = await Promise.all([fetchTrace(model), whenReady(tab, origin)]);
      tab.postMessage({ perfetto: { buffer, title: model.get("title"), fileName: "trace.json.gz" } }, origin);
      status.textContent = `Opened in ${origin}.`;
    } catch (error) {
      status.textContent = error.message;
    }
  });
}

export default { render };
