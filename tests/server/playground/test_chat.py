"""Holding a conversation, and losing none of it, at a desktop's width and a phone's."""

import pytest
from selenium.webdriver.common.keys import Keys

from skipstone.server.http import listener
from skipstone.server.settings import ServerSettings
from tests.server.fakes import fake_model, says
from tests.server.harness import serving, submitted_to, wait_until
from tests.server.playground.page import DESKTOP, PHONE

LONG = "\n\n".join("abcdefghijklmnopqrstuvwxyz")  # Taller than either window.
NOTICE_ACTION = "#notices button:not(.quiet)"  # Such as Retry or Undo.


def prompts(requests):
    return [bytes(request.prompt).decode() for request in requests]


def test_a_chat_is_free_and_keeps_its_turns_with_the_newest_in_view(visit, serve_fake):
    server = serve_fake(script=says(LONG))
    seen, page = submitted_to(server.model), visit(server)
    assert (page.send("One"), page.send("Two")) == ("Finished", "Finished")
    assert prompts(seen) == ["One|", f"One|{LONG}|Two|"]
    assert [request.grammar for request in seen] == [None, None]
    assert page.texts(".bubble") == ["One", "Two"]
    assert all(map(page.in_view, (".body p", ".retry", "#draft", "#send", "#tokens-toggle")))
    assert not page.in_view(".bubble")
    assert page.overflowing() == []


def test_the_chat_the_draft_and_the_settings_outlast_the_page(visit, serve_fake):
    server = serve_fake(script=says("Yes"))
    seen, page = submitted_to(server.model), visit(server)
    page.click("#settings-toggle")
    page.fill("#system", "Be brief")
    page.send("One")
    page.fill("#draft", "Half a thou")
    page.reload()
    assert (page.chat, page.draft) == (["One", "Yes"], "Half a thou")
    page.click("#reference")
    wait_until(lambda: "structured_outputs.regex" in page.text("body"))
    assert page.overflowing() == []
    page.browser.find_element("link text", "playground").click()
    page.wait_for_start()
    assert (page.chat, page.draft) == (["One", "Yes"], "Half a thou")
    assert page.texts("#chips button") == ["System prompt"]
    page.send("Two")
    assert prompts(seen)[-1] == "Be brief|One|Yes|Two|"


def test_typed_text_is_never_lost(visit, serve_fake):
    server = serve_fake(script=says("Yes"))
    seen, page = submitted_to(server.model), visit(server)
    page.constrain("regex", "mine")
    page.fill("#draft", "Typed")
    page.click("#raw-mode")
    page.click(".example.raw-only")
    assert page.ending() == "Finished"
    assert prompts(seen) == ["The first people landed on the Moon on"]
    assert page.chat[-1].endswith(".")  # The example's regex held, and the user's did not.
    page.click("#new-chat")
    assert page.chat == []
    page.click(NOTICE_ACTION)
    assert len(page.chat) == 2
    page.click("#chat-mode")
    assert (page.chat, page.draft) == ([], "Typed")
    assert page["#constraint"].get_property("value") == "mine"


def test_a_bad_schema_shows_beside_its_field_and_keeps_the_reply(visit, serve_fake):
    page = visit(serve_fake(script=says("Yes")))
    page.send("One")
    page.constrain("json", '{"type": "strnig"}')
    page.click("#settings-toggle")
    assert page.send("Two") == "Failed"
    assert "strnig" in page.text(".field:has(#constraint) + #field-error")
    assert page.focused == page["#constraint"]
    assert (page.chat, page.draft) == (["One", "Yes"], "Two")
    assert all(map(page.in_view, ("#field-error", ".body p")))
    page.click(".retry")
    assert (page.ending(), page.chat) == ("Failed", ["One", "Yes"])
    page.fill("#constraint", '{"const": 7}')
    assert page.all("#field-error") == []
    page.press(Keys.CONTROL, Keys.ENTER)
    assert (page.ending(), page.texts(".body code")) == ("Finished", ["7"])


def test_a_double_click_is_one_run(visit, serve_fake):
    server = serve_fake(script=says("Yes"))
    server.backend.hold()
    seen, page = submitted_to(server.model), visit(server)
    page.fill("#draft", "One")
    page.pointer().double_click(page["#send"]).perform()
    server.backend.release()
    assert (page.ending(), page.chat, len(seen)) == ("Finished", ["One", "Yes"], 1)


def test_copy_retry_edit_and_new_chat(visit, serve_fake):
    server = serve_fake(script=says("**Yes**"))
    seen, page = submitted_to(server.model), visit(server)
    page.send("One")
    page.send("Two")
    page.click(".assistant .copy")
    wait_until(lambda: page.clipboard() == "**Yes**")
    assert "<|end|>" not in page["main"].text
    page.click(".retry")
    assert (page.ending(), page.chat) == ("Finished", ["One", "Yes", "Two", "Yes"])
    page.all(".edit")[0].click()
    page.press("!", Keys.ENTER)
    assert (page.ending(), page.chat) == ("Finished", ["One!", "Yes"])
    page.click(NOTICE_ACTION)
    assert page.chat == ["One", "Yes", "Two", "Yes"]
    page.click("#new-chat")
    page.send("Three")
    assert prompts(seen)[2:] == ["One|**Yes**|Two|", "One!|", "Three|"]


def test_a_key_is_confirmed_and_the_reference_opens(visit, serve_fake):
    page = visit(serve_fake(ServerSettings(api_keys=["sésame"]), script=says("Yes")))
    assert "needs an API key" in page["#key-form"].text
    assert page.in_view("#key")
    page.press("sésam", Keys.ENTER)
    wait_until(lambda: "refused" in page["#key-form"].text)
    page.press("e", Keys.ENTER)
    wait_until(lambda: "key was accepted" in page["#notices"].text)
    page.click("#reference")
    wait_until(lambda: "structured_outputs.regex" in page.text("body"))
    page.browser.get(page.url)
    page.wait_for_start()
    assert (page.send(), page.chat) == ("Finished", ["Hi", "Yes"])
    assert "same" not in page.browser.execute_script("return JSON.stringify(localStorage)")


def test_a_stopped_server_is_named_and_can_be_retried(visit, monkeypatch):
    with serving(fake_model()[0]) as server:
        page = visit(server)
    assert page.send("One") == "Failed"
    assert "The server cannot be reached" in page["#notices"].text
    assert page.in_view("#notices p")
    assert (page.chat, page.draft) == ([], "One")
    claim = listener.claim
    monkeypatch.setattr(listener, "claim", lambda *_: claim(*server.address))
    with serving(fake_model(script=says("Yes"))[0]):
        assert page[NOTICE_ACTION].text == "Retry"
        page.click(NOTICE_ACTION)
        assert (page.ending(), page.chat, page.draft) == ("Finished", ["One", "Yes"], "")


@pytest.mark.parametrize("size", [PHONE])
def test_a_failure_in_mid_reply_keeps_what_came(visit, serve_fake):
    server = serve_fake(script=says("abcdef"))
    server.backend.release(2)
    page = visit(server)
    page.start()
    server.backend.wait_for_pass(3)
    server.backend.poison = ord("c")
    server.backend.release()
    assert (page.ending(), page.chat) == ("Failed", ["Hi", "abc"])
    server.backend.poison = None
    page.click(NOTICE_ACTION)
    assert (page.ending(), page.chat) == ("Finished", ["Hi", "abcdef"])


@pytest.mark.parametrize("size", [DESKTOP])
def test_a_chat_that_outgrows_the_context_offers_a_new_one(visit, serve_fake):
    page = visit(serve_fake(script=says("Yes"), max_model_len=32))
    assert (page.send("a" * 20), page.send("b" * 20)) == ("Finished", "Failed")
    page.click(NOTICE_ACTION)
    page.click("#send")
    assert (page.ending(), page.chat) == ("Finished", ["b" * 20, "Yes"])


def test_the_keyboard_alone_holds_a_chat(visit, serve_fake):
    server = serve_fake(ServerSettings(heartbeat_s=0.01), script=says("abcdef"))
    server.backend.release(2)
    seen, page = submitted_to(server.model), visit(server)
    page.press("One", Keys.SHIFT, Keys.ENTER, Keys.NULL, "more", Keys.ENTER)
    wait_until(lambda: page.chat == ["One\nmore", "ab"])
    page.press("Two", Keys.ENTER)  # While a reply streams, the draft waits.
    page.press(Keys.ESCAPE)
    assert (page.ending(), page.chat[-1], page.draft) == ("Stopped", "ab", "Two")
    server.backend.release()
    page.press(Keys.SHIFT, Keys.TAB)
    assert page.focused == page[".retry"]
    page.press(Keys.ENTER)
    assert (page.ending(), page.focused) == ("Finished", page["#draft"])
    page.press(Keys.ENTER)
    page.ending()
    assert prompts(seen) == ["One\nmore|", "One\nmore|", "One\nmore|abcdef|Two|"]
    page["#settings-toggle"].send_keys(Keys.ENTER)
    page["#system"].send_keys(Keys.ESCAPE)
    assert page.focused == page["#settings-toggle"]
    assert not page["#system"].is_displayed()


@pytest.mark.parametrize("size", [DESKTOP])
def test_two_tabs_share_one_chat(visit, serve_fake, browser):
    server = serve_fake(script=says("Yes"))
    page, first = visit(server), browser.current_window_handle
    browser.switch_to.new_window("tab")
    visit(server).send("One")
    browser.close()
    browser.switch_to.window(first)
    wait_until(lambda: page.chat == ["One", "Yes"])


@pytest.mark.parametrize("size", [DESKTOP])
def test_a_turn_in_one_tab_stops_the_other_and_loses_neither(visit, serve_fake, browser):
    server = serve_fake(script=says("abcdef"))
    server.backend.release(2)
    page, first = visit(server), browser.current_window_handle
    page.start("One")
    wait_until(lambda: page.chat == ["One", "ab"])
    browser.switch_to.new_window("tab")
    other = visit(server)
    other.start("Two")
    wait_until(lambda: "Two" in other.chat)
    second = browser.current_window_handle
    browser.switch_to.window(first)
    assert (page.ending(), "Another tab" in page.text("#notices")) == ("Stopped", True)
    wait_until(lambda: "Being written in another tab" in page.text(".facts"))
    server.backend.release()
    wait_until(lambda: page.chat[2:] == ["Two", "abcdef"])
    browser.switch_to.window(second)
    assert (other.ending(), other.chat[2:]) == ("Finished", ["Two", "abcdef"])
    browser.close()
    browser.switch_to.window(first)
    page.click(NOTICE_ACTION)
    assert page.chat == ["One", "ab"]


@pytest.mark.parametrize("size", [DESKTOP])
def test_a_turn_in_one_tab_leaves_the_other_its_tokens(visit, serve_fake, browser):
    server = serve_fake(script=says("Yes"))
    page, first = visit(server), browser.current_window_handle
    page.click("#tokens-toggle")
    page.send("One")
    browser.switch_to.new_window("tab")
    visit(server).send("Two")
    browser.close()
    browser.switch_to.window(first)
    wait_until(lambda: len(page.texts(".facts")) == 2)
    assert ["not kept" in facts for facts in page.texts(".facts")] == [False, True]


@pytest.mark.parametrize("size", [DESKTOP])
def test_a_retry_that_is_stopped_can_be_undone(visit, serve_fake):
    server = serve_fake(script=says("Yes"))
    page = visit(server)
    page.send("One")
    server.backend.hold()
    page.click(".retry")
    page.press(Keys.ESCAPE)
    assert (page.ending(), page.chat) == ("Stopped", ["One", ""])
    server.backend.release()
    page.click(NOTICE_ACTION)
    assert page.chat == ["One", "Yes"]


@pytest.mark.parametrize("keep", [True, False])
def test_an_edited_example_shows_its_constraint_and_can_drop_it(visit, serve_fake, keep):
    server = serve_fake(script=says("Yes"))
    seen, page = submitted_to(server.model), visit(server)
    page.click("#raw-mode")
    page.click(".example.raw-only")
    page.ending()
    page.click(".edit")
    assert "constraint" in page[".editor label"].text
    if not keep:
        page.click(".editor label")
    page.click(".editor .primary")
    wait_until(lambda: len(seen) == 2)
    page.ending()
    assert [request.grammar is not None for request in seen] == [True, keep]
