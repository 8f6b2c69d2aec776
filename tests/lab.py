"""A real JupyterLab on loopback, driven in headless Chromium. The browser tests and benchmarks/widgets.py share it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE_S = 60
OFFLINE_BROWSER = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
OFFLINE_LAB = [
    *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", "--port=0"),
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
ASK_KERNEL = """async (expression) => {
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    const reply = await kernel.requestExecute({ code: "", silent: true, user_expressions: { expression } }).done;
    return reply.content.user_expressions.expression;
}"""
RUN_CELL = """async (code) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    notebook.activeCellIndex = 0;
    notebook.activeCell.model.sharedModel.setSource(code);
    notebook.activeCell.model.outputs.clear();
    jupyterapp.commands.execute("notebook:run-cell");
}"""
KERNEL_IS_READY = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.connectionStatus === "connected" && kernel.status === "idle";
}"""


def until(condition, pause=time.sleep):
    "Wait for `condition()` to be true, and return it."
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still not so after {PATIENCE_S} s."
        pause(0.05)
    return value


class Lab:
    "A notebook of one cell. `complaints` collects the page's errors and any request that is not for the server."

    def __init__(self, page, url, folder):
        self.page, self.folder, self.complaints = page, folder, []
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("console", lambda message: message.type == "error" and self.complaints.append(message.text))
        page.on("pageerror", lambda error: self.complaints.append(f"{error}\n{error.stack}"))
        own = (url, f"blob:{url}", "data:")
        page.on("request", lambda request: request.url.startswith(own) or self.complaints.append(request.url))

    def run(self, code):
        "Start `code` in the cell, without waiting for it."
        self.page.evaluate(RUN_CELL, code)

    def value(self, expression):
        "An expression's value in the kernel, through JSON."
        as_text = f"__import__('IPython').display.Pretty(__import__('json').dumps({expression}))"
        reply = self.page.evaluate(ASK_KERNEL, as_text)
        assert reply["status"] == "ok", reply
        return json.loads(reply["data"]["text/plain"])

    def until(self, expression):
        return until(lambda: self.value(expression), lambda seconds: self.page.wait_for_timeout(1000 * seconds))

    def command(self, name, **args):
        self.page.evaluate("async ([name, args]) => void await jupyterapp.commands.execute(name, args)", [name, args])

    def wait_for_kernel(self):
        self.page.wait_for_function(KERNEL_IS_READY)


@contextmanager
def jupyterlab(folder: Path, width=1300, height=1300, scale=1):
    "A `Lab` whose server keeps its notebook, settings and state in `folder`."
    home, token = folder / ".jupyter", secrets.token_hex(16)
    for name, values in SETTINGS.items():
        file = home / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel), folder / "a.ipynb")
    own = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
    own |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(home / "ipython")}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "server.log").open("w"))
        command = [sys.executable, "-m", "jupyterlab", *OFFLINE_LAB]
        server = stack.enter_context(subprocess.Popen(command, cwd=folder, env=os.environ | own, stderr=log))
        stack.callback(server.terminate)
        playwright = stack.enter_context(sync_playwright())
        browser = stack.enter_context(playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_BROWSER))
        until(lambda: server.poll() is not None or list(home.glob("runtime/jpserver-*-open.html")))
        assert server.poll() is None, (folder / "server.log").read_text()
        url = f"http://127.0.0.1:{json.loads(next(home.glob('runtime/jpserver-*.json')).read_text())['port']}/"
        lab = Lab(browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale), url, folder)
        lab.page.goto(f"{url}lab/tree/a.ipynb?token={token}")
        lab.wait_for_kernel()
        lab.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        yield lab
