"""A seeded user works in two tabs while the server restarts. A plain model says what each tab must show.

For more seeds: PAGE_SEEDS=10 pytest tests/page/check_two_tabs.py
"""

import os
import random
import re
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import Page, expect

from tests.page import chatting
from tests.page.chatting import ANSWER, SCRIPT, answers, press, questions, titles
from tests.page.support import ask, wait_until_connected

# How often each is tried in a run, in a random order.
ACTIONS = {
    "send": 16,
    "edit": 6,
    "retry": 6,
    "stop": 4,
    "type": 4,
    "join": 8,
    "switch": 4,
    "delete": 2,
    "reload": 6,
    "restart": 2,
}


@dataclass(eq=False)
class Message:
    text: str  # of a reply that was cut short, the least that it must begin with
    is_whole: bool = True
    children: list["Message"] = field(default_factory=list)

    @property
    def pattern(self):
        return re.compile(f"^{re.escape(self.text)}{'$' if self.is_whole else ''}")


@dataclass(eq=False)
class Chat:
    title: str
    root: Message = field(default_factory=lambda: Message(""))
    branch: list[Message] = field(default_factory=list)

    def add(self, place, message):
        """The message becomes the newest version at this place of the branch."""
        parent = self.branch[place - 1] if place else self.root
        parent.children.append(message)
        self.branch[place:] = [message]


@dataclass(eq=False)
class Tab:
    page: Page
    chat: Chat | None = None
    held: Message | None = None  # its reply that is under way
    draft: str = ""


class User:
    def __init__(self, seed, server, pages):
        self.random = random.Random(seed)
        self.server = server
        self.tabs = [Tab(page) for page in pages]
        self.chats = []
        self.texts = (f"Text {number:03}" for number in range(1000))

    def run(self):
        actions = [name for name, count in ACTIONS.items() for _ in range(count)]
        self.random.shuffle(actions)
        for name in actions:
            tab = self.random.choice(self.tabs)
            print(name, "in tab", self.tabs.index(tab))
            getattr(self, name)(tab)
            self.check_tabs()
        for tab in self.tabs:
            self.finish(tab)

    def send(self, tab, ending=None):
        self.finish(tab)
        text = tab.draft or next(self.texts)
        tab.draft = ""
        if not tab.chat:
            tab.chat = Chat(title=text)
            self.chats.append(tab.chat)
        tab.chat.add(len(tab.chat.branch), Message(text))
        self.answer(tab, lambda: ask(tab.page, text), ending)

    def stop(self, tab):
        self.send(tab, ending="stopped")

    def edit(self, tab):
        if not tab.chat:
            return self.send(tab)
        self.finish(tab)
        turn = self.random.randrange(len(tab.chat.branch) // 2)
        text = next(self.texts)
        tab.chat.add(2 * turn, Message(text))
        self.answer(tab, lambda: chatting.edit(tab.page, turn, text))

    def retry(self, tab):
        self.finish(tab)
        replies = tab.chat.branch[1::2] if tab.chat else []
        ended = [reply for reply in replies if all(reply is not each.held for each in self.tabs)]
        if not ended:
            return self.send(tab)
        turn = replies.index(self.random.choice(ended))
        del tab.chat.branch[2 * turn + 1 :]
        self.answer(tab, tab.page.locator(".assistant").nth(turn).get_by_role("button", name="Retry").click)

    def answer(self, tab, start, ending=None):
        """Calls `start`, and lets the reply finish, holds it half way, or stops it."""
        ending = ending or self.random.choice(["finished", "held"])
        reply = Message("", is_whole=False)
        tab.chat.add(len(tab.chat.branch), reply)
        # The gate holds the reply back, so that it is surely seen under way.
        chatting.hold_after(tab.page, 0 if ending == "stopped" else 1)
        start()
        expect(tab.page.locator("#stop")).to_be_visible()
        if ending == "stopped":
            tab.page.keyboard.press("Escape")
            chatting.release(tab.page)
            chatting.wait_until_idle(tab.page)
            return
        reply.text = "One"
        tab.held = reply
        self.check_tab(tab)
        if ending == "finished":
            self.finish(tab)

    def finish(self, tab):
        chatting.release(tab.page)
        if tab.held:
            chatting.wait_until_idle(tab.page)
            tab.held.text = ANSWER
            tab.held.is_whole = True
            tab.held = None

    def type(self, tab):
        tab.draft = next(self.texts)
        tab.page.fill("#draft", tab.draft)

    def join(self, tab):
        [other] = [each for each in self.tabs if each is not tab]
        self.open(tab, other.chat)

    def switch(self, tab):
        self.open(tab, self.random.choice([None, *self.chats]))

    def open(self, tab, chat):
        if tab.draft:
            self.send(tab)
        self.finish(tab)
        tab.chat = chat
        press(tab.page, chat.title if chat else "New chat")

    def delete(self, tab):
        if not self.chats:
            return
        chat = self.random.choice(self.chats)
        self.chats.remove(chat)
        chatting.act_on(tab.page, chat.title, "Delete")
        for each in self.tabs:
            if each.chat is chat:
                each.chat = None
                each.held = None

    def reload(self, tab):
        tab.held = None
        chatting.reload(tab.page)

    def restart(self, _):
        self.server.kill()
        for tab in self.tabs:
            expect(tab.page.locator("#connection")).not_to_have_class("ready")
            tab.held = None
        self.server.start()
        for tab in self.tabs:
            wait_until_connected(tab.page)

    def check_tabs(self):
        for tab in self.tabs:
            self.check_tab(tab)

    def check_tab(self, tab):
        branch = tab.chat.branch if tab.chat else []
        expect(questions(tab.page)).to_have_text([message.text for message in branch[::2]])
        expect(answers(tab.page)).to_have_text([message.pattern for message in branch[1::2]])
        under_way = [each.held for each in self.tabs if each.held in branch]
        expect(tab.page.locator("[aria-busy=true]")).to_have_count(len(under_way))
        expect(titles(tab.page)).to_have_count(len(self.chats))
        if tab.draft:
            # Once its chat is deleted, it comes after any draft that the new chat had.
            expect(tab.page.locator("#draft")).to_have_value(re.compile(f"{tab.draft}$"))

    def check_every_version(self, page):
        stored = {chat["title"]: chat["messages"] for chat in chatting.exported(page)["chats"]}
        assert sorted(stored) == sorted(chat.title for chat in self.chats)
        for chat in self.chats:
            check_children(chat.root, None, stored[chat.title])


def check_children(parent, parent_id, stored):
    children = [message for message in stored if message["parent"] == parent_id]
    for wanted, child in zip(parent.children, children, strict=True):
        assert wanted.pattern.match(child["content"])
        check_children(wanted, child["id"], stored)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PAGE_SEEDS", 1))))
def test_random_work_in_two_tabs_loses_no_message(new_tab, serve, standin, seed):
    server = serve(standin(script=SCRIPT))
    pages = [chatting.open_tab(new_tab, server.url) for _ in range(2)]
    chatting.set_settings(pages[0], temperature=0)
    user = User(seed, server, pages)
    user.run()
    user.send(user.tabs[0], ending="finished")  # so that there is something to export
    user.check_tabs()
    for page in [*pages, chatting.open_tab(new_tab, server.url)]:
        user.check_every_version(page)
