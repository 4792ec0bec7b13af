"""The list of chats: renaming, searching, export and import, and the chats of version 1."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.page.chatting import (
    ANSWER,
    TOO_LARGE_TO_STORE,
    act_on,
    answers,
    attach,
    chat_of,
    converse,
    edit,
    expect_attached,
    exported,
    file,
    file_of,
    import_file,
    limit_storage,
    open_greedy_tab,
    open_tab,
    press,
    questions,
    reload,
    titles,
    wait_until_idle,
)

# The localStorage of the page of version 1, after two chats.
VERSION_1 = json.loads(Path(__file__).with_name("version_1.json").read_text(encoding="utf-8"))
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
QUESTION = {"role": "user", "content": "Why?"}
REPLY = {"role": "assistant", "content": "Because."}


@pytest.fixture
def page(new_tab, server):
    return open_greedy_tab(new_tab, server.url)


def test_a_new_name_reaches_the_other_tab_and_outlives_its_next_message(page, new_tab, server):
    converse(page, "First")
    other = open_tab(new_tab, server.url)
    for typed, key in [("Dropped", "Escape"), ("  ", "Enter"), (" Elms ", "Enter")]:
        act_on(page, "First", "Rename")
        page.get_by_label("The chat's name").fill(typed)
        page.keyboard.press(key)
    expect(titles(other)).to_have_text(["Elms"])
    converse(other, "Second")
    reload(page)
    expect(titles(page)).to_have_text(["Elms"])


def test_search_finds_every_word_in_any_version_and_opens_the_message(page):
    converse(page, "Drinks", "Is a CAFÉ (a+b) open?")
    edit(page, 1, "Is a bar open?")
    expect(questions(page).last).to_have_text("Is a bar open?")
    wait_until_idle(page)
    press(page, "New chat")
    converse(page, "Open the door")
    for query, found in [
        ("open", ["Open the door", "Drinks"]),
        ("door bar", []),
        ("grows door", ["Open the door"]),
        (".*", []),
        ("", ["Open the door", "Drinks"]),
        ("(a+b) cafe", ["Drinks"]),
    ]:
        page.locator("#search").press("Escape")
        page.keyboard.type(query)
        expect(titles(page)).to_have_text(found)
        expect(page.locator("#no-match")).to_be_visible(visible=not found)
    page.locator(".opener", has_text="CAFÉ").click()
    expect(questions(page)).to_have_text(["Drinks", "Is a CAFÉ (a+b) open?"])
    press(page, "New chat")
    converse(page, "Which cafe has (a+b)?")
    expect(titles(page)).to_have_text(["Which cafe has (a+b)?", "Drinks"])


def test_an_export_comes_back_whole_and_importing_it_again_adds_nothing(page, new_tab, server):
    attach(page, file("notes.txt", b"Elm"))
    expect_attached(page, ["notes.txt"])
    converse(page, "First")
    press(page, "Retry")
    expect(page.locator(".versions:visible")).to_contain_text("2 / 2")
    with page.expect_download() as download:
        act_on(page, "First", "Export")
    assert download.value.suggested_filename == "First.json"
    content = download.value.path().read_bytes()
    act_on(page, "First", "Delete")
    expect(titles(page)).to_have_count(0)

    other = open_tab(new_tab, server.url)
    import_file(page, content)
    expect(page.locator("#list-notice")).to_have_text("Imported 3 messages in 1 chat.")
    expect(titles(other)).to_have_text(["First"])
    assert exported(other) == json.loads(content)

    press(page, "First")
    converse(page, "Second")
    import_file(page, content)
    expect(page.locator("#list-notice")).to_contain_text("nothing that is not here already")
    expect(questions(page)).to_have_text(["First", "Second"])


def test_a_changed_file_adds_a_version_and_replaces_nothing(page):
    changed = REPLY | {"content": "Just so."}
    import_file(page, file_of(chat_of(QUESTION, REPLY, id="a"), chat_of(QUESTION, changed, id="a")))
    expect(page.locator("#list-notice")).to_have_text("Imported 3 messages in 1 chat.")
    [chat] = exported(page)["chats"]
    assert sorted(message["content"] for message in chat["messages"]) == ["Because.", "Just so.", "Why?"]


def test_a_file_reads_the_same_however_an_editor_saved_it(page):
    encodings = ["utf-8", "utf-16-le", "utf-16-be"]
    for encoding in encodings:
        text = json.dumps(file_of(chat_of(QUESTION, title=f"盆栽 {encoding}")), indent=1, ensure_ascii=False)
        import_file(page, ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding))
        expect(titles(page).first).to_have_text(f"盆栽 {encoding}")


def test_a_bad_file_gets_a_message_that_names_the_place_and_changes_nothing(page):
    good = chat_of(QUESTION, REPLY)
    image = {"kind": "image", "name": "a.svg", "data": "data:image/svg+xml,<svg/>"}
    for content, message in [
        (b"", "it is empty"),
        (b"\x89PNG\r\n", "it is not UTF-8 text"),
        (json.dumps(file_of(good)).encode()[:-9], "it is not JSON, or it is cut short"),
        (None, "it is not an export of Bonsai's chats"),
        (file_of(good, version=3), "needs a later release"),
        ([good], "it is not an export of Bonsai's chats"),
        (file_of(good, None), 'chat 2: "messages" must be a list'),
        (file_of(good, chat_of(QUESTION, title=7)), 'chat 2: "title" must be of the type string'),
        (file_of(chat_of(QUESTION, {"role": "tool"})), 'chat 1: message 2: "role" must be'),
        (file_of(chat_of({"role": "user", "content": [1]})), 'message 1: "content" must be a string'),
        (file_of(chat_of(REPLY)), "message 1: a reply must come after a question"),
        (file_of(chat_of(QUESTION, REPLY, REPLY)), "message 3: a reply must come after a question"),
        (file_of(chat_of(QUESTION | {"id": "a", "parent": "a"})), "the id of an earlier message"),
        (file_of(chat_of(QUESTION | {"id": "a"}, REPLY | {"id": "a"})), 'has the same "id"'),
        (file_of(chat_of(QUESTION | {"attachments": [image]})), "the attachment a.svg is neither"),
    ]:
        import_file(page, content)
        expect(page.locator("#list-notice")).to_contain_text(message)
        expect(page.locator("#list-notice")).to_contain_text("Nothing was imported from chats.json")
    reload(page)
    expect(titles(page)).to_have_count(0)


def test_an_odd_file_is_shown_as_text_and_its_chat_can_go_on(page):
    notes = {"kind": "text", "name": MARKUP, "data": MARKUP}
    question = {"id": "text", "role": "user", "content": MARKUP, "attachments": [notes]}
    ending = {"finish_reason": MARKUP, "usage": MARKUP, "timings": [], "notices": [MARKUP, 7]}
    reply = {"id": "__proto__", "role": "assistant", "content": MARKUP, "reasoning": MARKUP, "done": ending}
    failed = {"role": "assistant", "content": "", "error": MARKUP}
    fields = {"id": "new", "title": MARKUP + "\n" * 9 + "!" * 9999, "shown": "none", "cutAfter": "none"}
    import_file(page, file_of(chat_of(question, reply, QUESTION, failed, **fields)))
    page.fill("#search", "onerror")
    expect(page.locator(".opener small")).to_contain_text("onerror")
    assert len(titles(page).inner_text()) == 120
    page.locator(".opener").click()
    page.locator(".user summary").click()
    page.locator(".assistant summary:visible").click()
    for place in (".opener span", ".text", ".attachment pre", "details .markdown", ".content", ".figures"):
        expect(page.locator(place).first).to_contain_text(MARKUP)
    expect(page.locator(".failure:visible")).to_contain_text(MARKUP)
    assert page.locator(":is(nav, #messages) :is(img, script)").count() == 0
    assert page.evaluate("window.ran") is None

    page.fill("#draft", "Go on")
    reload(page)
    expect(page.get_by_label("Edit the message")).to_have_count(0)
    press(page, "Send")
    expect(answers(page).last).to_have_text(ANSWER)


def test_a_long_chat_opens_at_its_end_and_formats_the_rest_as_it_comes_into_view(page):
    turns = [(QUESTION, REPLY | {"content": f"**Reply {number}**"}) for number in range(250)]
    import_file(page, file_of(chat_of(*[message for turn in turns for message in turn])))
    press(page, "Why?")
    expect(page.locator("#messages > article")).to_have_count(500)
    expect(answers(page).last.locator("strong")).to_be_in_viewport()
    assert page.locator(".content strong").count() < 25
    expect(answers(page).first).to_have_text("**Reply 0**")
    page.evaluate("scroller.scrollTop = 0")
    expect(answers(page).first.locator("strong")).to_be_in_viewport()


def store_version_1(page, **more):
    texts = {key: json.dumps(value) for key, value in VERSION_1.items()} | more
    page.evaluate("texts => { Object.assign(localStorage, texts); }", texts)


def chat_keys(page):
    return page.evaluate(r"Object.keys(localStorage).filter((key) => /\.(chat|draft)\./.test(key))")


def test_the_chats_drafts_and_settings_of_version_1_open_whole(new_tab, server):
    earlier = new_tab()
    earlier.goto(server.url + "/health")
    store_version_1(earlier)
    page = open_tab(new_tab, server.url)
    expect(titles(page)).to_have_text(["Refused", "Which tree?"])
    expect(questions(page)).to_have_text(["Which tree?", "שלום <b>🌳</b>\nA second line"])
    expect(page.locator(".content strong")).to_have_text(["tree", "tree"])
    expect(page.locator(".figures").last).to_contain_text("tokens/s")
    expect(page.locator("#draft")).to_have_value("Half typed")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    assert not chat_keys(page)

    # As if the tab had closed before the old keys were removed.
    store_version_1(earlier)
    reload(page)
    for chat in exported(page)["chats"]:
        old = VERSION_1[f"bonsai.v1.chat.{chat['id']}"]
        assert chat["changed"] == old["changed"]
        for message, old_message in zip(chat["messages"], old["messages"], strict=True):
            for field in ("role", "content", "reasoning", "error"):
                assert message.get(field) == old_message.get(field)

    press(page, "Send")
    expect(answers(page)).to_have_text([ANSWER] * 3)
    [sent] = page.requests_sent
    assert (sent["temperature"], sent["top_k"], sent["seed"], sent["reasoning_effort"]) == (0, 40, 11, "low")
    assert sent["messages"][0]["content"] == "Be brief."
    assert "top_p" not in sent  # version 1 had stored a 7
    press(page, "New chat")
    expect(page.locator("#draft")).to_have_value("For a new chat")


def test_with_a_full_store_an_import_says_so_and_a_chat_of_version_1_waits_for_room(new_tab, server):
    large = chat_of(QUESTION, REPLY | {"content": TOO_LARGE_TO_STORE}, id="large")
    earlier = new_tab()
    lift_limit = limit_storage(earlier, server.url)
    store_version_1(earlier, **{"bonsai.v1.chat.large": json.dumps(large)})
    page = open_tab(new_tab, server.url)
    expect(page.locator("#notice")).to_contain_text("stay in localStorage. This browser's storage is full")
    assert "bonsai.v1.chat.large" in chat_keys(page)
    import_file(page, file_of(chat_of(QUESTION, title="Small"), large))
    expect(page.locator("#list-notice")).to_contain_text("storage is full")
    lift_limit()
    reload(page)
    expect(titles(page)).to_have_text(["Why?", "Refused", "Which tree?"])


def test_a_damaged_chat_of_version_1_is_named_and_kept_and_the_others_open(page):
    store_version_1(page, **{"bonsai.v1.chat.torn": '{"messages": [{"ro'})
    reload(page)
    expect(page.locator("#notice")).to_contain_text("bonsai.v1.chat.torn is damaged")
    expect(titles(page)).to_have_text(["Refused", "Which tree?"])
    assert chat_keys(page) == ["bonsai.v1.chat.torn"]
