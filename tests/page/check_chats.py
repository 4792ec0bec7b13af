"""Nothing that is typed or answered is lost: two tabs, versions, refusals, reloads and a full store."""

import re

import pytest
from playwright.sync_api import expect

from tests.page.chatting import (
    ANSWER,
    SCRIPT,
    TOO_LARGE_TO_STORE,
    act_on,
    answers,
    attach,
    converse,
    edit,
    expect_attached,
    exported,
    file,
    hold_after,
    limit_storage,
    open_greedy_tab,
    open_tab,
    press,
    questions,
    release,
    reload,
    set_settings,
    titles,
    wait_until_idle,
)
from tests.page.support import ask, wait_until_connected

TOO_LONG = "x " * 3000


@pytest.fixture
def page(new_tab, server):
    return open_greedy_tab(new_tab, server.url)


def test_two_tabs_on_one_chat_keep_and_show_each_others_messages(page, new_tab, server):
    hold_after(page, 1)
    ask(page, "First")
    expect(answers(page)).to_have_text(["One"])
    other = open_tab(new_tab, server.url)
    expect(other.locator("[aria-busy=true] .content")).to_have_text("One")
    converse(other, "Second")
    expect(answers(page)).to_have_text(["One", ANSWER])
    release(page)
    for _ in range(2):
        for tab in (page, other):
            expect(questions(tab)).to_have_text(["First", "Second"])
            expect(answers(tab)).to_have_text([ANSWER, ANSWER])
        reload(page)
        reload(other)


def test_a_tab_hears_of_a_message_whose_own_tab_closes_as_it_is_stored(page, new_tab, server):
    converse(page, "First")
    other = open_tab(new_tab, server.url)
    # To its tab, the write never ends.
    other.evaluate("() => { IDBTransaction.prototype.addEventListener = () => {}; }")
    ask(other, "Second")
    expect(questions(page)).to_have_text(["First", "Second"])
    other.close()
    converse(page, "Third")
    assert [text for role, text in page.prompts[-1] if role == "user"] == ["First", "Second", "Third"]


def test_a_deleted_chat_stays_deleted_and_the_other_tabs_draft_goes_on(page, new_tab, server):
    hold_after(page, 1)
    ask(page, "Doomed")
    expect(answers(page)).to_have_text(["One"])
    page.fill("#draft", "Half typed")
    other = open_tab(new_tab, server.url)
    act_on(other, "Doomed", "Delete")
    expect(page.locator("#welcome")).to_be_visible()
    release(page)
    expect(page.locator("#draft")).to_have_value("Half typed")
    converse(page, "Next")
    reload(other)
    expect(titles(other)).to_have_text(["Next"])
    stored = other.evaluate("""async () => {
        const { openDB } = await import("./static/vendor/idb.js");
        return (await (await openDB("bonsai")).getAll("messages")).map((message) => message.content);
    }""")
    assert sorted(stored) == ["Next", ANSWER]


def test_edits_and_retries_keep_the_earlier_versions(page):
    converse(page, "First", "Second")
    set_settings(page, max_tokens=3)
    press(page, "Retry")
    expect(answers(page)).to_have_text([ANSWER, "One"])
    wait_until_idle(page)
    edit(page, 0, "Other")
    expect(questions(page)).to_have_text(["Other"])
    wait_until_idle(page)
    assert page.prompts[-2:] == [
        [("user", "First"), ("assistant", ANSWER), ("user", "Second")],
        [("user", "Other")],
    ]

    reload(page)
    expect(page.locator(".user .versions")).to_contain_text("2 / 2")
    press(page, "Previous version")
    expect(answers(page)).to_have_text([ANSWER, "One"])
    press(page, "Previous version")
    expect(answers(page)).to_have_text([ANSWER, ANSWER])
    converse(page, "Third")
    assert [text for _, text in page.prompts[-1]] == ["First", ANSWER, "Second", ANSWER, "Third"]


def test_a_refused_retry_or_edit_leaves_the_old_text(page):
    converse(page, "First", "Second")
    edit(page, 0, TOO_LONG)
    expect(page.locator("#notice")).to_contain_text("your edit is its last version")
    expect(questions(page)).to_have_text(["First", "Second"])

    set_settings(page, system=TOO_LONG)
    press(page, "Retry")
    expect(page.locator("#notice")).to_contain_text("The earlier answer stays")
    reload(page)
    expect(answers(page)).to_have_text([ANSWER, ANSWER])
    expect(page.locator(".assistant .versions:visible")).to_have_count(0)
    press(page, "Next version")
    expect(questions(page)).to_have_text([TOO_LONG])


@pytest.mark.parametrize("delay_ms", [0, 120])
def test_a_double_click_on_send_asks_once_and_stops_nothing(page, delay_ms):
    hold_after(page, 1)
    page.fill("#draft", "Once")
    page.dblclick("#send", delay=delay_ms)
    expect(answers(page)).to_have_text(["One"])
    assert len(page.prompts) == 1 and not page.cancels
    release(page)
    expect(answers(page)).to_have_text([ANSWER])


def test_a_stopped_question_stays_in_the_context_and_a_refused_one_says_that_it_does_not(page):
    long = "y " * 900
    page.evaluate(
        """text => {
            const stop = () => document.getElementById("stop").click();
            new MutationObserver(stop).observe(messages, { childList: true });
            draft.value = text;
            composer.requestSubmit();
        }""",
        long,
    )
    expect(page.locator(".figures")).to_contain_text("stopped")
    reload(page)
    converse(page, TOO_LONG)
    expect(page.locator(".failure:visible")).to_contain_text("later turns leave this question out")
    converse(page, "Short")
    assert [text for role, text in page.prompts[-1] if role == "user"] == [long, "Short"]
    expect(answers(page).last).to_have_text(ANSWER)


def test_drafts_edits_and_half_a_reply_outlive_a_reload(page, new_tab, server):
    converse(page, "First")
    other = open_tab(new_tab, server.url)
    hold_after(page, 2)
    ask(page, "Second")
    expect(answers(page).last).to_have_text("One tree")
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edit the message").fill("Half edited")
    attach(page, file("notes.txt", b"Elm"))
    expect_attached(page, ["notes.txt"])
    other.fill("#draft", "Theirs")
    page.fill("#draft", "Ours")
    reload(page)
    expect(answers(page).last).to_have_text("One tree")
    for tab in (page, other):
        expect(tab.locator(".failure:visible")).to_contain_text("did not finish")
    expect(page.get_by_label("Edit the message")).to_have_value("Half edited")
    expect(page.locator("#draft")).to_have_value("Ours")
    reload(other)
    expect(other.locator("#draft")).to_have_value("Theirs")

    press(page, "Send")
    expect(answers(page)).to_have_text([ANSWER, "One tree", ANSWER])
    assert "Elm" in page.prompts[-1][-1][1]
    # A closed tab's draft is offered to the next tab, and a sent one is not.
    other.close()
    third = open_tab(new_tab, server.url)
    expect(third.locator("#draft")).to_have_value("Theirs")
    expect(third.locator(".user .attachments")).to_contain_text("notes.txt")
    expect(third.locator("#attached")).to_be_hidden()


def test_each_chat_has_its_own_draft(page):
    converse(page, "First")
    page.fill("#draft", "For the first")
    press(page, "New chat")
    page.fill("#draft", "For a new one")
    press(page, "First")
    expect(page.locator("#draft")).to_have_value("For the first")
    press(page, "New chat")
    expect(page.locator("#draft")).to_have_value("For a new one")


def test_text_stays_while_the_server_is_away(new_tab, serve, standin):
    server = serve(standin(script=SCRIPT))
    page = open_greedy_tab(new_tab, server.url)
    hold_after(page, 1)
    ask(page, "First")
    expect(answers(page)).to_have_text(["One"])
    server.kill()
    expect(page.locator(".failure:visible")).to_contain_text("the connection was lost")
    ask(page, "Still there?")
    expect(page.locator("#notice")).to_contain_text("not connected")
    server.start()
    wait_until_connected(page)
    expect(page.locator("#notice")).to_be_hidden()
    release(page)
    page.keyboard.press("Enter")
    expect(answers(page)).to_have_text(["One", ANSWER])


def test_a_full_store_says_so_and_saves_the_rest_once_there_is_room(new_tab, server):
    lift_limit = limit_storage(new_tab(), server.url)
    page = open_greedy_tab(new_tab, server.url)
    converse(page, "Old")
    press(page, "New chat")
    page.evaluate("text => { draft.value = text; composer.requestSubmit(); }", TOO_LARGE_TO_STORE)
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    wait_until_idle(page)
    converse(page, "Later")
    expect(answers(page).last).to_have_text(ANSWER)
    wanted = [TOO_LARGE_TO_STORE, "", "Later", ANSWER]
    assert [message["content"] for message in exported(page)["chats"][0]["messages"]] == wanted

    lift_limit()
    act_on(page, "Old", "Delete")
    expect(page.locator("#unsaved")).to_be_hidden()
    reload(page)
    assert [message["content"] for message in exported(page)["chats"][0]["messages"]] == wanted


def test_a_draft_that_a_full_store_refused_is_still_there_after_another_chat(new_tab, server):
    limit_storage(new_tab(), server.url)
    page = open_tab(new_tab, server.url)
    converse(page, "Old")
    press(page, "New chat")
    page.fill("#draft", "Typed")
    attach(page, file("large.txt", TOO_LARGE_TO_STORE.encode()))
    expect(page.locator("#notice")).to_contain_text("storage is full")
    press(page, "Old")
    expect(questions(page)).to_have_text(["Old"])
    expect_attached(page, [])
    press(page, "New chat")
    expect(page.locator("#draft")).to_have_value("Typed")
    expect_attached(page, ["large.txt"])


def test_a_browser_with_no_storage_can_still_chat_and_says_so(new_tab, server):
    page = new_tab()
    page.add_init_script("""for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("denied", "SecurityError"); } });
    }""")
    page.goto(server.url)
    wait_until_connected(page)
    set_settings(page, temperature=0)
    converse(page, "First", "Second")
    expect(answers(page)).to_have_text([ANSWER, ANSWER])
    expect(page.locator("#unsaved")).to_contain_text("switched off")


def test_the_gauge_warns_of_a_full_context_and_the_chat_can_go_on(page):
    def gauge():
        text = page.locator("#context").inner_text()
        return int(re.fullmatch(r"about ([\d,]+) of 2,048 tokens", text)[1].replace(",", ""))

    first, second, third, fourth, fifth = (f"{number} " + "z" * 520 for number in range(5))
    converse(page, first, second)
    usage = exported(page)["chats"][0]["messages"][-1]["done"]["usage"]
    assert usage["prompt_tokens"] < gauge() <= usage["prompt_tokens"] + usage["completion_tokens"]
    expect(page.locator("#context-advice")).to_be_hidden()
    before = gauge()
    page.fill("#draft", third)
    assert gauge() > before + 300
    converse(page, third)
    expect(page.locator("#context-advice")).to_contain_text("nearly full")

    converse(page, fourth)
    press(page, "Leave out older messages and retry")
    expect(answers(page)).to_have_text([ANSWER] * 4)
    wait_until_idle(page)
    reload(page)
    converse(page, fifth)
    expect(answers(page)).to_have_text([ANSWER] * 5)
    sent = [text for role, text in page.prompts[-1] if role == "user"]
    assert sent[-2:] == [fourth, fifth] and first not in sent
    expect(page.locator(".cut + .user .text")).to_have_text(sent[0])

    press(page, "Include them again")
    expect(page.locator("#context-advice")).to_contain_text("may not fit")
    press(page, "Leave out older messages")
    expect(page.locator("#context-advice")).to_be_hidden()
    assert gauge() <= 1024


def test_a_question_that_alone_is_too_long_gets_advice(page):
    converse(page, TOO_LONG)
    expect(page.locator(".assistant .advice")).to_contain_text("larger --context")
    converse(page, "Short", TOO_LONG * 2)
    expect(page.locator(".assistant .advice").last).to_contain_text("This question alone may be longer")


def test_settings_changed_in_two_tabs_are_both_kept(page, new_tab, server):
    other = open_tab(new_tab, server.url)
    press(other, "Settings")
    set_settings(page, system="Be brief.", top_k=7)
    other.fill("[name=seed]", "11")
    press(other, "Done")
    other.select_option("#effort", "low")
    expect(page.locator("#effort")).to_have_value("low")
    reload(other)
    for tab in (page, other):
        converse(tab, f"From {id(tab)}")
        [sent] = tab.requests_sent
        assert (sent["top_k"], sent["seed"], sent["reasoning_effort"]) == (7, 11, "low")
        assert sent["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_bad_setting_is_never_saved_and_a_decimal_comma_is_a_point(page):
    press(page, "Settings")
    page.get_by_label("Temperature").fill("")
    page.keyboard.type("0,7\t")
    page.get_by_label("Longest reply").fill("1,000")
    press(page, "Done")
    expect(page.locator("#settings-fault")).to_contain_text("may mean 1000 or 1")
    page.get_by_label("Longest reply").fill("4")
    page.get_by_role("button", name="Done").click(position={"x": 20, "y": 28})
    expect(page.locator("dialog")).to_be_hidden()
    press(page, "Settings")
    page.get_by_label("Top-p").focus()
    page.keyboard.type("10")  # its first digit alone would be a good one
    page.keyboard.press("Escape")
    expect(page.locator("#notice")).to_contain_text("Top-p must be at most 1")
    expect(page.get_by_label("Top-p")).to_have_value("")
    reload(page)
    converse(page, "Hello")
    [sent] = page.requests_sent
    assert (sent["temperature"], sent["max_tokens"]) == (0.7, 4) and "top_p" not in sent


def test_a_question_goes_to_the_picked_model_also_after_a_reload(new_tab, serve, standin):
    further = standin(script=(b"</think>", b"Elm"))
    page = open_greedy_tab(new_tab, serve(standin(script=SCRIPT), "--models", further).url)
    converse(page, "First")
    page.select_option("#model", further.stem)
    reload(page)
    converse(page, "Second")
    expect(answers(page)).to_have_text([ANSWER, "Elm"])


def test_right_to_left_text_reads_from_the_right(page):
    page.fill("#draft", "שלום, עולם!")
    expect(page.locator("#draft")).to_have_css("direction", "rtl")
    page.keyboard.press("Enter")
    for text in (questions(page), titles(page)):
        expect(text).to_have_css("direction", "rtl")


def test_a_long_prompt_shows_its_bar_and_escape_stops_it_on_a_phone(new_tab, serve):
    page = open_tab(new_tab, serve("starter").url)
    page.set_viewport_size({"width": 360, "height": 700})
    ask(page, "Tell me a story. " * 300)
    expect(page.locator(".progress")).to_contain_text("from the cache")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.keyboard.press("Escape")
    expect(page.locator(".figures")).to_contain_text("stopped")
