"""What a message can hold, which model answers it, and the token view."""

import json
import random
import socket

import pytest
from PIL import Image
from selenium.webdriver.common.keys import Keys

from skipstone.loaded import load_model
from skipstone.server.pool.adapter_folders import AdapterFolders
from skipstone.server.settings import ServerSettings
from tests.images.fakes import seeing_model, tiles_in, tiles_of
from tests.images.files import data_url, png, saved
from tests.lora.adapters import write_adapter
from tests.protocols.openai.test_accounting import FORM, script
from tests.protocols.openai.test_tools import THINKER, TIDE
from tests.server.fakes import fake_model, fake_pooler, says
from tests.server.harness import submitted_to, wait_until
from tests.server.playground.page import DESKTOP, PHONE

CODE = f'print("<b>{"wide " * 20}</b>")'
MARKDOWN = f"""\
# Title

3. *one*
4. `a < b`

| {"w" * 60} | b |
|---|--:|
| 1 | 2 |

```python
{CODE}
```
"""
HTML = [
    "<script>document.title = 1</script>",
    '<img src="HOST/a" onerror="document.title = 1">',
    "x <code><svg onload=alert(1) <iframe src=HOST/b></code>",
    '<style>@import "HOST/c";</style><link rel="preconnect" href="HOST">',
    '<meta http-equiv="refresh" content="0; HOST"><form id="composer">🦊',
    "![a <b>](HOST/d)",
    "![e][f]",
]
LINKS = """
[f]: HOST/f

[one](javascript:alert(1)) [two](data:text/html,x) [three](/reset) [four](HOST/g)

```"><img/src=HOST/h>
x
```
"""


def test_the_page_needs_no_key_and_may_load_nothing(serve_fake):
    server = serve_fake(settings=ServerSettings(api_keys=["sesame"]))
    response = server.http.get("/")
    assert response.status_code == 200
    policy = response.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy
    assert "sesame" not in response.text


def test_markdown_is_rendered_and_fits_the_screen(visit, serve_fake):
    page = visit(serve_fake(script=says(MARKDOWN)))
    page.send()
    assert page.texts(".body :is(h1, ol[start='3'] em, li code, td[align=right])") == [
        *("Title", "one", "a < b", "2")
    ]
    assert page.texts(".code-bar span, .body pre") == ["python", CODE]
    assert page.overflowing() == []
    # As on a page that came over plain HTTP from another machine.
    page.browser.execute_script("navigator.clipboard.writeText = undefined")
    page.click(".code .copy")
    wait_until(lambda: page.clipboard() == CODE)


def test_hostile_markdown_stays_text_and_reaches_no_other_host(visit, serve_fake):
    with socket.create_server(("127.0.0.1", 0)) as other:
        host = f"http://127.0.0.1:{other.getsockname()[1]}"
        lines = [line.replace("HOST", host) for line in HTML]
        text = "\n\n".join([*lines, LINKS.replace("HOST", host)])
        reply = says(f"{lines[1]}</think>{text}")
        page = visit(serve_fake(script=reply, template=THINKER, max_model_len=2048))
        assert page.send(text) == "Finished"
        assert page.texts(".body p")[: len(lines)] == lines
        assert (page.text(".bubble"), page.text(".reasoning p")) == (text, lines[1])
        page.click("#tokens-toggle")
        assert text in page.text(".tokens")
        assert page.all("main :is(script, img, svg, iframe, style, link, meta, [onerror])") == []
        links = "return [...document.querySelectorAll('main a[href]')].map(a => [a.href, a.rel])"
        found = dict(page.browser.execute_script(links))
        assert f"{host}/g" in found
        assert all(url.startswith(host) and "noreferrer" in rel for url, rel in found.items())
        assert page.browser.title == "Skipstone playground"
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.mark.parametrize("size", [PHONE])
def test_reasoning_is_folded_and_a_call_takes_its_result(visit, serve_fake):
    call = '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Hull"}}\n</tool_call>'
    server = serve_fake(script=says(f"Hm.</think>{call}"), template=THINKER, max_model_len=2048)
    seen, page = submitted_to(server.model), visit(server)
    page.click("#settings-toggle")
    page.fill("#tools", json.dumps(TIDE)[:-1])
    page.start()
    assert "not valid JSON" in page.text(".field:has(#tools) + #field-error")
    page.press("}", Keys.ESCAPE)
    assert page.send() == "Finished"
    assert page[".reasoning"].text == "Reasoning"
    page.click(".reasoning summary")
    assert page[".reasoning"].text == "Reasoning\nHm."
    assert page.texts(".call :is(code, pre)") == ["get_tide", '{"port": "Hull"}']
    page[".call textarea"].send_keys("At noon", Keys.ENTER)
    assert page.ending() == "Finished"
    assert all(part in bytes(seen[-1].prompt).decode() for part in ('"Hull"', "At noon"))


@pytest.mark.parametrize("size", [PHONE])
def test_an_attached_image_outlasts_a_reload_and_reaches_the_model(
    visit, serve, vision_model, tmp_path
):
    server = serve(seeing_model(vision_model("idefics3")))
    seen, page = submitted_to(server.model), visit(server)
    (tmp_path / "a.png").write_bytes(png(7))
    (tmp_path / "b.txt").write_text("Words")
    page["#files"].send_keys(f"{tmp_path / 'a.png'}\n{tmp_path / 'b.txt'}")
    wait_until(lambda: page.text("#notices p") == "b.txt is not an image.")
    page.click("#settings-toggle")
    page.fill("#max-tokens", "2")
    page.reload()
    assert page.send() == "Cut short at the token limit"
    assert tiles_in(seen[-1]) == tiles_of(server.model, 7)
    assert (page[".bubble img"].get_property("naturalWidth"), page.all("#attached img")) == (40, [])


@pytest.mark.parametrize("size", [DESKTOP])
def test_a_photo_is_kept_over_a_reload_before_and_after_it_is_sent(visit, serve_fake, tmp_path):
    """Chromium reads a large record from IndexedDB in another way than a small one."""
    photo = saved(Image.frombytes("RGB", (600, 400), random.Random(0).randbytes(600 * 400 * 3)))
    (tmp_path / "photo.png").write_bytes(photo)
    page = visit(serve_fake(script=says("Yes")))
    page["#files"].send_keys(str(tmp_path / "photo.png"))
    wait_until(lambda: page.all("#attached img"))
    page.wait_for_saves()
    page.reload()
    assert page.send() == "Finished"
    page.wait_for_saves()
    page.reload()
    assert page[".bubble img"].get_attribute("src") == data_url(photo)
    assert "reads only text" in page.text(".warnings")
    assert "messages[" not in page.text(".warnings")


@pytest.mark.parametrize("size", [DESKTOP])
@pytest.mark.parametrize(
    ("kind", "event", "data"),
    [("paste", "ClipboardEvent", "clipboardData"), ("drop", "DragEvent", "dataTransfer")],
)
def test_an_image_is_pasted_or_dropped_anywhere(visit, serve_fake, kind, event, data):
    page = visit(serve_fake())
    page.browser.execute_script(
        f"""const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(arguments[0])], "a.png", {{type: "image/png"}}));
        document.body.dispatchEvent(new {event}("{kind}", {{{data}: files, bubbles: true}}));""",
        list(png()),
    )
    wait_until(lambda: page.all("#attached img"))
    assert page["#attached img"].get_attribute("src") == data_url(png())


@pytest.mark.parametrize("size", [DESKTOP])
def test_chat_models_and_adapters_are_offered(visit, serve, tiny_model, tmp_path):
    write_adapter(tmp_path / "pirate")
    server = serve(
        load_model(tiny_model, threads=1, kv_cache_tokens=1024),
        ServerSettings(adapter_folders=AdapterFolders([tmp_path], max_rank=8)),
        others=[fake_pooler("embedder")[0], fake_model(script=says("Yes"))[0]],
    )
    server.http.post("/v1/load_lora_adapter", json={"lora_name": "pirate", "lora_path": "pirate"})
    page = visit(server)
    assert page.texts("#model > option") == [server.model.name, "fake"]
    assert page.texts("#model [label=Adapters] option") == ["pirate"]
    page.choose("#model", "fake")
    page.reload()
    assert (page.send(), page.chat) == ("Finished", ["Hi", "Yes"])
    page.choose("#model", "pirate")
    page.click("#settings-toggle")
    page.fill("#max-tokens", "2")
    page.send()
    assert 'model_name="pirate"} 2' in server.http.get("/metrics").text
    assert "no chat model" in visit(serve(fake_pooler("embedder")[0])).text("#notices")


def test_a_click_or_the_keyboard_pins_a_token(visit, serve_fake):
    page = visit(serve_fake(script=script))
    page.constrain("grammar", FORM)
    page.send()
    page.click("#tokens-toggle")
    page.pointer().move_to_element(page[".tokens .generated"]).perform()
    assert page.text("#inspector p code") == "2"
    on_the_way = page.pointer().click(page[".tokens .backtracked"])
    on_the_way.move_to_element(page[".tokens .forced"]).perform()
    assert "Taken back" in page["#inspector"].text
    assert all(map(page.in_view, ("#inspector tr:first-child", ".tokens .backtracked")))
    assert page.overflowing() == []
    page.press(Keys.HOME)
    assert page.text("#inspector p code") == "B"
    assert (len(page.all("#inspector .masked")), len(page.all("#inspector .chosen"))) == (5, 1)
    page.press(Keys.END)
    page.press(Keys.ARROW_LEFT)
    assert page.text("#inspector p code") == "␣"
    page.press(Keys.TAB)
    assert page.focused.tag_name == "summary"
    page.press(Keys.ESCAPE)
    page.pointer().move_to_element(page[".tokens .generated"]).perform()
    assert page.text("#inspector p code") == "2"


@pytest.mark.parametrize("size", [DESKTOP])
def test_each_origin_has_its_colour_in_light_and_dark(visit, serve_fake, browser):
    server = serve_fake(script=script)
    page = visit(server)
    page.constrain("grammar", FORM)
    page.click("#tokens-toggle")
    page.send()
    page.click(".prompt-tokens summary")
    wait_until(lambda: page.all(".tokens .input"))
    origins = {"input": "Hi|", "forced": "Be   ", "generated": "ok12", "backtracked": "."}
    assert {name: page.text(f".tokens .{name}") for name in origins} == origins
    assert page.texts(".captures td:not(.number)") == [
        *("mood", "ok", "digits[]", "1", "digits[]", "2")
    ]
    assert page.text("#saved-note") == f"10 tokens in {len(server.backend.passes)} passes"
    colours = set()
    for scheme in ("dark", "light"):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        for name in (*origins, "drafted"):
            colours.add(page[f"#legend .{name}"].value_of_css_property("background-color"))
    assert len(colours) == 10


@pytest.mark.slow
@pytest.mark.parametrize("size", [DESKTOP])
def test_every_example_runs_and_a_real_model_shows_its_drafts(visit, smol):
    page, drafts = visit(smol), {}
    page.click("#settings-toggle")
    page.fill("#max-tokens", "40")
    for mode in ("chat", "raw"):
        page.click(f"#{mode}-mode")
        for example in page.all(f".example.{mode}-only strong"):
            name = example.text
            example.click()
            assert page.ending() != "Failed", page["body"].text
            drafts[name] = (len(page.all(".tokens .drafted")), page.text("#drafts-note"))
            page.click("#new-chat")
    count, note = drafts["Drafts"]
    assert count > 0
    assert note.startswith(f"{count} of ")
