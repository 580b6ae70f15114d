"""The playground in a browser, used as a person would use it."""

from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from tests.server.harness import wait_until

DESKTOP, PHONE = (1280, 800), (390, 740)

# Whether the element's last line is in the window, with nothing over it or clipping it.
_IN_VIEW = """
const element = [...document.querySelectorAll(arguments[0])].at(-1);
const box = element.getBoundingClientRect();
const seen = document.elementFromPoint((box.left + box.right) / 2, box.bottom - 6);
return box.left >= 0 && box.right <= innerWidth && element.contains(seen);
"""
_OVERFLOWING = """
const parts = document.querySelectorAll("html, header, main, footer, aside");
return [...parts].filter((part) => part.scrollWidth > part.clientWidth).map((part) => part.tagName);
"""
# A read waits for the writes that were begun before it.
_AWAIT_SAVES = """
indexedDB.open("skipstone /").onsuccess = ({ target: { result: database } }) => {
  database.transaction("records").objectStore("records").count().onsuccess = () => arguments[0]();
  database.close();
};
"""


class Page:
    def __init__(self, browser, server, size):
        self.browser = browser
        self.url = str(server.http.base_url).rstrip("/")
        width, height = size
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(self.url)
        self.wait_for_start()

    def wait_for_start(self):
        ready = "return !!document.querySelector('#model option, .notice:not([hidden])')"
        wait_until(lambda: self.browser.execute_script(ready))

    def reload(self):
        self.browser.refresh()
        self.wait_for_start()

    def wait_for_saves(self):
        """A test can reload faster than a browser writes a photo."""
        self.browser.execute_async_script(_AWAIT_SAVES)

    def __getitem__(self, selector):
        """The last match, which in a chat is the newest."""
        return self.all(selector)[-1]

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        found = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(found, selector)

    def text(self, selector):
        return "".join(self.texts(selector))

    @property
    def chat(self):
        return self.texts(".bubble > .plain, .body")

    @property
    def draft(self):
        return self["#draft"].get_property("value")

    @property
    def focused(self):
        return self.browser.switch_to.active_element

    def clipboard(self):
        permission = {"origin": self.url, "permissions": ["clipboardReadWrite"]}
        self.browser.execute_cdp_cmd("Browser.grantPermissions", permission)
        return self.browser.execute_script("return navigator.clipboard.readText()")

    def in_view(self, selector):
        return self.browser.execute_script(_IN_VIEW, selector)

    def overflowing(self):
        """The parts of the page that scroll sideways."""
        return self.browser.execute_script(_OVERFLOWING)

    def pointer(self):
        return ActionChains(self.browser, duration=0)

    def click(self, selector):
        self[selector].click()

    def press(self, *keys):
        self.focused.send_keys(*keys)

    def fill(self, selector, text):
        """Pastes the text, since ChromeDriver types slowly, and has no keys for emoji."""
        self.browser.execute_script("arguments[0].select(); arguments[0].focus()", self[selector])
        self.browser.execute_cdp_cmd("Input.insertText", {"text": text})

    def choose(self, selector, value):
        Select(self[selector]).select_by_value(value)

    def constrain(self, kind, text):
        self.click("#settings-toggle")
        self.choose("#kind", kind)
        self.fill("#constraint", text)

    def start(self, text="Hi"):
        self.fill("#draft", text)
        self.press(Keys.ENTER)

    def send(self, text="Hi"):
        self.start(text)
        return self.ending()

    def ending(self):
        """Waits for the request that is running, and says how it ended."""
        wait_until(lambda: self.text("#status") not in ("", "Replying"))
        return self.text("#status")
