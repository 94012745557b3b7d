"""A real JupyterLab in headless Chromium."""

import contextlib
import json
import os
import re
import socket
import sys

from playwright.sync_api import expect, sync_playwright

from tests.harness import need_program, wait_for

PREFIX = "/user/ada/"
NOTEBOOK = "[jupyterapp.shell.currentWidget, ...jupyterapp.shell.widgets('main')].find((each) => each?.sessionContext)"
# Jupyter lets go of a kernel's TCP ports before the kernel binds them, and another test can take one meanwhile.
UNIX_SOCKETS = "--KernelManager.transport=ipc"
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def browser_page(height=900, width=1100):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=need_program("chromium"), args=QUIET_BROWSER)
        try:
            expect.set_options(timeout=40_000)
            yield _new_page(browser, {"width": width, "height": height})
        finally:
            browser.close()


def page_beside(page):
    """A second page of the same browser, which `with` closes."""
    return _new_page(page.context.browser, page.viewport_size)


def _new_page(browser, viewport):
    page = browser.new_page(viewport=viewport)
    page.set_default_timeout(60_000)
    return page


def collect_errors(page):
    """All that the browser's console shows as an error."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda said: said.type == "error" and errors.append(f"{said.text} {said.location['url']}"))
    return errors


def screenshot(target, name):
    if folder := os.environ.get("SCREENSHOTS"):
        target.screenshot(path=f"{folder}/{name}.png")


def enter(console, line):
    expect(console).to_have_attribute("data-ready", "true")
    console.get_by_label("pdb command").fill(line)
    console.get_by_label("pdb command").press("Enter")


def click_cell(page, row):
    """In the first column of the page's heatmap."""
    page.locator(".js-plotly-plot").first.scroll_into_view_if_needed()
    across, down = (page.locator(ticks).bounding_box() for ticks in (".nsewdrag >> nth=0", f".ytick text >> nth={row}"))
    point = across["x"] + 15, down["y"] + down["height"] / 2
    page.mouse.move(*point, steps=3)
    expect(page.locator(".hovertext")).to_be_visible()
    page.mouse.click(*point)


def command(page, name, **arguments):
    page.evaluate("([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments])


def button(within, name):
    return within.get_by_role("button", name=name, exact=isinstance(name, str))


def in_kernel(page, code, subshell=None):
    """What the code prints."""
    return page.evaluate(
        f"""async ([code, subshell]) => {{
            const kernel = {NOTEBOOK}.sessionContext.session.kernel;
            kernel.subshellId = subshell;
            const future = kernel.requestExecute({{code}});
            kernel.subshellId = null;
            let printed = "";
            future.onIOPub = (message) => {{ printed += message.content.text ?? message.content.evalue ?? ""; }};
            await future.done;
            return printed;
        }}""",
        [code, subshell],
    )


def saved_cells(page, jobs, name):
    import nbformat

    page.evaluate(f"{NOTEBOOK}.context.save()")
    return nbformat.read(jobs.folder / f"{name}.ipynb", 4).cells


def reload_with(page, widget):
    """Reload, and wait for the widget. ipywidgets loses any widget whose state comes just as its 2 s of waiting end."""
    lost = page.get_by_text("Error displaying widget: model not found")
    page.reload()
    expect(widget.or_(lost).first).to_be_visible()
    if lost.count():
        page.reload()
    expect(widget).to_be_visible()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Lab:
    """A server that has both JupyterLab and Notebook 7, under a prefix as on JupyterHub."""

    def __init__(self, jobs, theme="JupyterLab Light"):
        self._folder, home = jobs.folder, jobs.folder / "jupyter"
        settings = {
            "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
            "apputils-extension/themes": {"theme": theme},
            "notebook-extension/tracker": {"windowingMode": "none"},
        }
        for name, values in settings.items():
            path = home / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
        options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=", "--IdentityProvider.token=test"]
        options += [f"--ServerApp.base_url={PREFIX}", "--JupyterNotebookApp.expose_app_in_browser=True", UNIX_SOCKETS]
        environment = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA")}
        environment["JUPYTER_RUNTIME_DIR"] = jobs.socket_folder()
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self.server = server = jobs.spawn([sys.executable, "-m", "jupyterlab", *options], env=environment)
        address = rf"http://127.0.0.1:([1-9]\d+){PREFIX}"
        self.url, port = wait_for(lambda: re.search(address, server.log), lambda: server.log).group(0, 1)
        wait_for(lambda: _listens(int(port)), lambda: server.log)  # It prints the address first.

    def write(self, name, cells):
        import nbformat  # It takes seconds, which each collection of the tests would pay.

        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells], metadata=kernel)
        nbformat.write(notebook, self._folder / f"{name}.ipynb")

    def open(self, page, name, cells, app="lab"):
        """Open a new notebook with these cells, in a workspace of its own, and run them."""
        self.write(name, cells)
        route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
        page.goto(f"{self.url}{route}/{name}.ipynb?token=test")
        wait_for_kernel(page)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        command(page, "notebook:run-all-cells")


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus === 'connected'"
    )


def open_notebook(jobs, page, cells, theme="JupyterLab Light"):
    Lab(jobs, theme).open(page, "debug", cells)
