"""The page at the root, in headless Chromium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from skipstone.server.settings import ServerSettings
from tests.protocols.openai.test_accounting import FORM, script
from tests.server.fakes import fake_model, fake_pooler, says
from tests.server.harness import submitted_to, wait_until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>🦊'


def test_the_page_needs_no_key_and_may_load_nothing(serve_fake):
    server = serve_fake(settings=ServerSettings(api_keys=["sesame"]))
    response = server.http.get("/")
    assert response.status_code == 200
    policy = response.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy
    assert "sesame" not in response.text
    assert server.http.get("/v1/models").status_code == 401


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver: apt install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    # Its sandbox cannot start as root or in most containers. It reaches no host but the server.
    flags = ["headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1280,900"]
    flags += ["no-proxy-server", "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


class Page:
    def __init__(self, browser, server, path="/"):
        self.browser = browser
        browser.get_log("browser")
        browser.get(str(server.http.base_url.join(path)))

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        found = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(found, selector)

    def press(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def start(self, prompt="Hi", kind="", constraint=""):
        Select(self["#kind"]).select_by_value(kind)
        for selector, text in (("#constraint", constraint), ("#prompt", prompt)):
            self.browser.execute_script("arguments[0].value = arguments[1]", self[selector], text)
        self["#prompt"].send_keys(Keys.CONTROL, Keys.ENTER)

    def run(self, *args):
        self.start(*args)
        return self.status()

    def status(self):
        wait_until(lambda: self["#status"].text not in ("", "Running…"))
        return self["#status"].text


@pytest.mark.slow
def test_tokens_show_as_they_come_and_escape_stops_them(browser, serve_fake):
    server = serve_fake(ServerSettings(heartbeat_s=0.001), script=says("abcdef"))
    server.backend.release(2)
    page = Page(browser, server)
    page.start()
    wait_until(lambda: page["#reply"].text == "ab")
    assert (page["#status"].text, page["#saved-note"].text) == ("Running…", "2 tokens in 2 passes")
    page.press(Keys.ESCAPE)
    assert page.status() == "Stopped"


@pytest.mark.slow
def test_each_origin_has_its_colour_in_light_and_dark(browser, serve_fake):
    server = serve_fake(script=script)
    page = Page(browser, server)
    assert page.run("Hi", "grammar", FORM) == "Finished"
    origins = {"input": "Hi|", "forced": "Be   ", "generated": "ok12", "backtracked": "."}
    assert {name: "".join(page.texts(f".tokens .{name}")) for name in origins} == origins
    assert page.texts("#captures td:not(.number)") == [
        *("mood", "ok", "digits[]", "1", "digits[]", "2")
    ]
    assert page["#saved-note"].text == f"10 tokens in {len(server.backend.passes)} passes"
    colours = set()
    for scheme in ("light", "dark"):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        for name in (*origins, "drafted"):
            colours.add(page[f"#legend .{name}"].value_of_css_property("background-color"))
    assert len(colours) == 10
    assert browser.get_log("browser") == []  # A breach of the policy would be there.


@pytest.mark.slow
def test_the_keyboard_and_the_pointer_reach_each_token_s_alternatives(browser, serve_fake):
    page = Page(browser, serve_fake(script=script))
    page.run("Hi", "grammar", FORM)
    page["#run"].send_keys(Keys.TAB)
    assert page.texts("#inspector p code") == ["B"]
    assert (len(page.all("#inspector .masked")), len(page.all("#inspector .chosen"))) == (5, 1)
    page.press(Keys.END)
    page.press(Keys.ARROW_LEFT)
    assert page.texts("#inspector p code") == ["␣"]
    page.press(Keys.TAB)
    assert browser.switch_to.active_element.tag_name == "summary"
    webdriver.ActionChains(browser).move_to_element(page["#reply .backtracked"]).perform()
    assert "Taken back" in page["#inspector"].text


@pytest.mark.slow
def test_markup_stays_text_wherever_it_goes(browser, serve_fake):
    server = serve_fake(script=says(MARKUP))
    seen, page = submitted_to(server.model), Page(browser, server)
    page.run(MARKUP, "grammar", 'start: all\nall[capture="<img>"]: /[^🦊]*🦊/')
    assert page.texts("#reply") == [MARKUP]
    assert page["#captures td"].text == "<img>"
    page["#keep"].click()
    assert MARKUP in page["#history"].text
    page.run("More")
    assert bytes(seen[-1].prompt).decode() == f"{MARKUP}|{MARKUP}|More|"
    assert page.run("Hi", "json", '{"format": "<img src=x>", "type": "string"}') == "Failed"
    assert "<img src=x>" in page["#error"].text
    assert (page.all("img"), len(page.all("script"))) == ([], 1)
    assert browser.title == "Skipstone playground"


@pytest.mark.slow
def test_the_page_asks_for_a_key_and_then_uses_it(browser, serve_fake):
    page = Page(
        browser, serve_fake(settings=ServerSettings(api_keys=["sesame"]), script=says("Yes"))
    )
    wait_until(lambda: "needs an API key" in page["#error"].text)
    page.press("sesam", Keys.ENTER)
    wait_until(lambda: "refused" in page["#error"].text)
    page.press("e", Keys.ENTER)
    wait_until(lambda: page.texts("#model option") == ["fake"])
    assert (page.run(), page["#reply"].text) == ("Finished", "Yes<|end|>")


@pytest.mark.slow
def test_every_example_runs_and_a_real_model_shows_its_drafts(browser, smol):
    page, drafts = Page(browser, smol), {}
    page["#max-tokens"].send_keys(Keys.CONTROL, "a", Keys.NULL, "40")
    for name in page.texts("#example option"):
        Select(page["#example"]).select_by_visible_text(name)
        page["#run"].click()
        assert page.status() != "Failed", page["#error"].text
        drafts[name] = (len(page.all("#reply .drafted")), page["#drafts-note"].text)
    count, note = drafts["Drafts"]
    assert count > 0
    assert note.startswith(f"{count} of ")


@pytest.mark.slow
def test_the_reference_shows_with_its_style(browser, serve_fake):
    page = Page(browser, serve_fake(), "/docs")
    assert page["table"].value_of_css_property("border-collapse") == "collapse"
    assert "structured_outputs.regex" in page["body"].text


@pytest.mark.slow
def test_only_chat_models_are_offered(browser, serve):
    page = Page(browser, serve(fake_pooler("embedder")[0], others=[fake_model()[0]]))
    wait_until(lambda: page.texts("#model option"))
    assert page.texts("#model option") == ["fake"]
    page = Page(browser, serve(fake_pooler("embedder")[0]))
    wait_until(lambda: "no chat model" in page["body"].text)
