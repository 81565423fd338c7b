"""Drive headless Chromium or Firefox through one small interface, with no network.

Playwright drives only its own build of Firefox, so the system's is driven by WebDriver BiDi.
"""

import base64
import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

WIDTH, HEIGHT = 1280, 720
REQUIRED = "FLOWRT_TEST_BROWSERS_REQUIRED"
_PATIENCE_SECONDS = 120

_FIREFOX_OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.region.update.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
}
# WebDriver's codes for the keys that have no character.
_KEYS = {
    "Tab": "\ue004",
    "Enter": "\ue006",
    "Escape": "\ue00c",
    "End": "\ue010",
    "Home": "\ue011",
    "ArrowLeft": "\ue012",
    "ArrowUp": "\ue013",
    "ArrowRight": "\ue014",
    "ArrowDown": "\ue015",
}
_PAINTED = "await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def find_program(*names):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    give_up = pytest.fail if os.environ.get(REQUIRED) else pytest.skip
    return give_up(f"{names[0]} is not on the PATH")


class Page:
    """What tests do with a page. `problems` gathers its errors, console messages and requests."""

    def open(self, path, fragment=""):
        self.problems = []
        self.navigate("about:blank")
        self.url = Path(path).as_uri()
        self.navigate(self.url + fragment)
        self.script(_PAINTED)
        return self

    def script(self, body, *arguments):
        """The result of an async function's body, which reads `args` and returns plain data."""
        function = f"async (args) => JSON.stringify(await (async () => {{ {body} }})() ?? null)"
        return json.loads(self.evaluate(f"({function})({json.dumps(arguments)})"))

    def each(self, selector, expression):
        body = f"return [...document.querySelectorAll(args[0])].map((e) => {expression})"
        return self.script(body, selector)

    def texts(self, selector):
        return self.each(selector, "e.innerText ?? e.textContent")

    def text(self, selector):
        [text] = self.texts(selector)
        return text

    def attributes(self, selector, name):
        return self.each(selector, f"e.getAttribute({json.dumps(name)})")

    def box(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")[0]

    def middle(self, selector):
        box = self.box(selector)
        return round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)

    def click(self, selector):
        point = self.middle(selector)
        hit = "return Boolean(document.elementFromPoint(args[1], args[2])?.closest(args[0]))"
        assert self.script(hit, selector, *point), f"{selector} is hidden at {point}"
        self.drag(point)

    def wait_for(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.script(f"{_PAINTED}; return Boolean({condition})"):
            assert time.monotonic() < deadline, f"never true: {condition}"

    def search(self, text):
        """Put the text in the search box, and go to the first thing found."""
        body = "const box = document.getElementById('search'); box.focus(); box.value = args[0];"
        self.script(f"{body} box.dispatchEvent(new Event('input'))", text)
        self.press("Enter")


class Chromium(Page):
    def __init__(self, stack):
        from playwright.sync_api import sync_playwright

        program, offline = find_program("chromium"), "--host-resolver-rules=MAP * ~NOTFOUND"
        launcher = stack.enter_context(sync_playwright()).chromium
        browser = launcher.launch(executable_path=program, args=[offline])
        stack.callback(browser.close)
        self._page = page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.set_default_timeout(1000 * _PATIENCE_SECONDS)
        page.on("console", lambda message: self.problems.append(message.text))
        page.on("pageerror", lambda error: self.problems.append(error.stack))
        page.on("request", lambda sent: sent.url == self.url or self.problems.append(sent.url))
        self.navigate, self.evaluate, self.press = page.goto, page.evaluate, page.keyboard.press
        self.screenshot = page.screenshot

    def prefer(self, scheme):
        self._page.emulate_media(color_scheme=scheme)

    def drag(self, first, *others):
        self._page.mouse.move(*first)
        self._page.mouse.down()
        for point in others:
            self._page.mouse.move(*point)
        self._page.mouse.up()

    def wheel(self, point, pixels):
        self._page.mouse.move(*point)
        self._page.mouse.wheel(0, pixels)


class Firefox(Page):
    def __init__(self, stack):
        from websockets.sync.client import connect

        program = find_program("firefox-esr", "firefox")
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        settings = [f"user_pref({json.dumps(pair)[1:-1]});" for pair in _FIREFOX_OFFLINE.items()]
        (home / "user.js").write_text("\n".join(settings))
        command = [program, "--headless", "--profile", home, "--remote-debugging-port=0"]
        environment = os.environ | {"HOME": str(home)}
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        stack.callback(process.communicate)
        stack.callback(process.terminate)
        lines = (re.search(r"BiDi listening on (\S+)", line) for line in process.stderr)
        address = next(filter(None, lines))[1]
        self._socket = stack.enter_context(
            connect(f"{address}/session", proxy=None, max_size=None, open_timeout=_PATIENCE_SECONDS)
        )
        self._numbers = itertools.count()
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]
        self._send("session.subscribe", events=["log.entryAdded"], contexts=[self._context])
        self._command("browsingContext.setViewport", viewport={"width": WIDTH, "height": HEIGHT})

    def navigate(self, url):
        self._command("browsingContext.navigate", url=url, wait="complete")

    def evaluate(self, expression):
        where = {"target": {"context": self._context}, "awaitPromise": True}
        answer = self._send("script.evaluate", expression=expression, **where)
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return answer["result"]["value"]

    def screenshot(self):
        return base64.b64decode(self._command("browsingContext.captureScreenshot")["data"])

    def press(self, key):
        value = _KEYS.get(key, key)
        self._act("key", {"type": "keyDown", "value": value}, {"type": "keyUp", "value": value})

    def drag(self, *points):
        first, *others = ({"type": "pointerMove", "x": x, "y": y} for x, y in points)
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._act("pointer", first, down, *others, up)

    def wheel(self, point, pixels):
        turn = {"type": "scroll", "x": point[0], "y": point[1], "deltaX": 0, "deltaY": pixels}
        self._act("wheel", turn)

    def _act(self, device, *actions):
        source = {"type": device, "id": device, "actions": actions}
        self._command("input.performActions", actions=[source])

    def _command(self, method, **parameters):
        return self._send(method, context=self._context, **parameters)

    def _send(self, method, **parameters):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": parameters}))
        while (message := json.loads(self._socket.recv(_PATIENCE_SECONDS))).get("id") != number:
            self.problems.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextmanager
def launched(name):
    with ExitStack() as stack:
        yield {"chromium": Chromium, "firefox": Firefox}[name](stack)
