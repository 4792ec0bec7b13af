"""Replies are shown as they were meant, and no character vanishes. MARKDOWN_ROUNDS sets the random rounds."""

# ruff: noqa: RUF001 (other scripts have their own letters and punctuation)

import os
import random
import re

import pytest
from playwright.sync_api import expect

from tests.page.support import PageServer, visit

ROUNDS = int(os.environ.get("MARKDOWN_ROUNDS", 1500))
AS_WRITTEN = [
    *("5~10", "20~30", "~5 km", "~/src", "1~~2", "(~3)", "a ~ b"),
    *("2*3*4", "2 * 3", "2**3**4", "x**y", "(a+b)*(c+d)", "a*-b", "5%*2", "π*r**2", "x**-1", "2*$5"),
    *("长*宽*高", "длина*ширина*высота", "х**2**у"),
    *("*args", "**kwargs", "*.py", "src/*", "src/**/*.js", "**/*.md", "COUNT(*)", '"*"', "/* c */", ".*"),
    *("a^*b^*", "^_^", "int *p", "char* s", "a.*, b.* FROM", "P(A|B)"),
    *("snake_case_name", "__init__", "__main__.py", "_a_b_", "x_1", "(____)", "a__b__c"),
    *(r"C:\Users\me", r"C:\dir\*.txt", r"C:\_old\#1", r"\\server\share", r"\d+\.\d*", r"a\[0\]", r"\n"),
    *(r"\{x\}", r"¯\_(ツ)_/¯", r"a \ b"),
    *("$5", "$10.50", "$5-$10", "$5/$6", "US$5", "5$", "5 $", "($)", "$HOME/$USER", "${a}${b}", "$$$"),
    *("List<String>", "a<b", "c>d", "<div>", "</p>", "<!-- note -->", "<std::vector>", "<me@example.com>"),
    *("<https://example.com/~a_b_>", "&lt;", "&amp;", "&#65;", "&copy", "R&D"),
    *("handlers[0](event)", "m[i][j]", "[1]", "![a](b.png)", "[x](javascript:f())", "C#", "🌳"),
]
FORMULAS = [
    *("$x$", "$a_1 + b_1$", "$a*b*c$", "$|x|$", "$ E = mc^2 $", "$2x$", r"$\{1, 2\}$", r"$5\$$", "$a<b>c$"),
    *(r"\(x_i^*\)", r"\( \frac{a}{b} \)", "$$f(x)[0](1)$$", r"$$a \\ b$$", r"\[ \text{a b} ~ c \]"),
]
# The source, and what it shows.
MARKUP = [
    *(("**bold**", "bold"), ("*two words*", "two words"), ("_it_", "it"), ("~~gone~~", "gone")),
    *(
        ("**S**ingle", "Single"),
        ("这是**重点**内容", "这是重点内容"),
        ("**注意：**这是**“重点”**和**`x`**的", "注意：这是“重点”和x的"),
        ("一，**二**，**三**。", "一，二，三。"),
        ("**2*3**", "2*3"),
        ("**$x$**", "«$x$»"),
    ),
    *(("`a|b`", "a|b"), ("`$x$ *y* \\`", "$x$ *y* \\"), ("[text](https://example.com)", "text")),
    *((r"2\*3", "2*3"), (r"\$7", "$7"), (r"a\_b", "a_b")),
]
PLACES = ["{}", "## {}", "- {}", "1. one\n   - {}", "> {}", "| one |\n|---|\n| {} |"]
# A formula is read as its source, whether KaTeX has drawn it yet or not.
HELPERS = """async () => {
  const { renderMarkdown } = await import("./static/markdown.js");
  window.rendered = (...texts) => {
    const element = Object.assign(document.createElement("div"), { className: "markdown" });
    for (const text of texts) renderMarkdown(element, text);
    return element;
  };
  window.textOf = (text) => {
    const element = rendered(text);
    for (const formula of element.querySelectorAll("math-formula")) {
      formula.replaceWith(`«${formula.textContent}»`);
    }
    document.body.append(element); // a code block fills itself once it is on the page
    element.remove();
    return element.textContent;
  };
}"""


@pytest.fixture(scope="module")
def server(standin):
    with PageServer(standin()) as server:
        yield server


@pytest.fixture
def page(page, server):
    visit(page, server.url)
    page.evaluate(HELPERS)
    return page


def texts_of(page, sources):
    return page.evaluate("sources => sources.map(textOf)", sources)


def show(page, text):
    page.evaluate("text => document.getElementById('scroller').replaceChildren(rendered(text))", text)
    return page.locator(".markdown")


def arithmetic(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(["2", "10", "0.5", "x", "n_1", "rate", "a[i]", "f(x)"])
    operator = rng.choice(["*", "*", "**", " * ", " ** ", "+", "-", "/", "^", "~", "<", ">", "*-"])
    expression = arithmetic(rng, depth - 1) + operator + arithmetic(rng, depth - 1)
    return f"({expression})" if rng.random() < 0.3 else expression


def random_line(rng):
    """Returns Markdown, and the text that it must show."""
    source = shown = "So"
    for _ in range(rng.randint(1, 6)):
        literal, formula, expression = rng.choice(AS_WRITTEN), rng.choice(FORMULAS), arithmetic(rng)
        pairs = [
            (literal,) * 2,
            (literal,) * 2,
            (expression,) * 2,
            (formula, f"«{formula}»"),
            rng.choice(MARKUP),
        ]
        written, meant = rng.choice(pairs)
        joint = rng.choice([" and ", ", then ", " or "])
        source += joint + written
        shown += joint + meant
    place = rng.choice(PLACES)
    return place.format(source), "one" * ("one" in place) + shown


def random_marks(rng):
    marks = [*"*_~$\\|<>[]()#-=&!: \n", "**", "$$", "\n\n", "\\(", "\\)", "`", "\n```\n", "\n- ", "\n> "]
    marks += ["\n|-|-|\n", "]: ", "]("]
    return "".join(rng.choice(marks if rng.random() < 0.7 else "abcxyz") for _ in range(rng.randint(1, 40)))


def test_no_character_vanishes_from_random_replies(page):
    cases = [random_line(random.Random(seed)) for seed in range(ROUNDS)]
    shown = texts_of(page, [source for source, _ in cases])
    wrong = [(source, got) for (source, meant), got in zip(cases, shown, strict=True) if got != meant]
    assert not wrong, "\n".join(map(repr, sorted(wrong, key=lambda case: len(case[0]))[:20]))


def test_no_letter_vanishes_among_random_marks(page):
    sources = [random_marks(random.Random(seed)) for seed in range(ROUNDS)]

    def letters(text):
        return re.findall("[abcxyz\ufdd0-\uffff]", text.replace("Copy", ""))

    shown = texts_of(page, sources)
    for source, got in zip(sources, shown, strict=True):
        assert letters(got) == letters(source), source


def test_a_streamed_reply_ends_as_one_that_came_whole(page):
    differs = """text => {
      const beginnings = Array.from({ length: text.length }, (_, index) => text.slice(0, index + 1));
      return !rendered(...beginnings).isEqualNode(rendered(text));
    }"""
    for seed in range(ROUNDS // 30):
        rng = random.Random(seed)
        blocks = [rng.choice([random_line(rng)[0], random_marks(rng)]) for _ in range(4)]
        assert not page.evaluate(differs, "\n\n".join(blocks)), seed


def test_what_looks_like_the_markup_of_a_block_loses_nothing(page):
    cases = {
        "[1]: https://example.com": "[1]: https://example.com",
        ">5 is large": ">5 is large",
        "* * * * * /bin/job": "* * * * * /bin/job",
        "- >= 5": ">= 5",
        ">>> 1 + 1": ">>> 1 + 1",
        "make \\\nall": "make \\\nall",
        "| a | b |\n|-|-|\n| 1 | 2 | 3 |": "ab12 | 3",
        "| a |\n|-|\n| 1<br>2 |": "a1\n2",
        "$$\na\n=\nb\n- c\n> d\n$$": "«$$\na\n=\nb\n- c\n> d\n$$»",
        "> \\[\n> a\n> \\]": "«\\[\na\n\\]»",
        "the $n$th": "the «$n$»th",
        r"3$\times$4 m$^2$ of H$_2$O": r"3«$\times$»4 m«$^2$» of H«$_2$»O",
        "- [x] done": "☑ done",
        "```sh\necho $a$ \\( 2*3 ~\n```": "shCopyecho $a$ \\( 2*3 ~",
    }
    assert dict(zip(cases, texts_of(page, list(cases)), strict=True)) == cases
    items = show(page, "3. a\n7. b\n\nText\n\n1. a\n1. b").locator("li")
    assert items.evaluate_all("items => items.map((item) => item.value)") == [3, 7, 1, 2]
    assert texts_of(page, ["> " * 20_000 + "deep"])[0].endswith("deep")


def test_maths_and_colours_are_loaded_only_when_needed(page):
    def loaded():
        names = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
        return {library for library in ("katex", "highlight") if any(library in name for name in names)}

    expect(show(page, "Plain, for $5\n\n```\nno language\n```").locator("pre")).to_have_text("no language")
    assert loaded() == set()

    reply = show(page, "```py\ndef f(): return '<b>'\n```\n```unheard-of\ndef\n```")
    expect(reply.locator(".hljs-keyword")).to_have_text(["def", "return"])
    expect(reply.locator("pre")).to_have_text(["def f(): return '<b>'", "def"])
    assert loaded() == {"highlight"}

    reply = show(page, r"$a$ \(\vec b\) $$\pmb c$$ \[5% d\] \begin{align}e&=f\end{align} $\unknown{g}$")
    expect(reply.locator(".katex-html")).to_have_text(
        [re.compile(each) for each in ["a", "b", "c", "5%d", "e.*=f"]]
    )
    expect(reply.locator(".katex-display")).to_have_count(3)
    expect(reply.locator("math-formula").last).to_have_text(r"$\unknown{g}$")
    assert reply.locator("svg").evaluate("arrow => arrow.style.width").endswith("em")
    assert page.evaluate("document.fonts.load('italic 1em KaTeX_Math').then((fonts) => fonts.length)") == 1


def test_headings_differ_in_size(page):
    headings = show(page, "\n".join("#" * level + " Title" for level in range(1, 7))).locator("> *")
    sizes = headings.evaluate_all("all => all.map((each) => parseFloat(getComputedStyle(each).fontSize))")
    assert len(sizes) == 6 and sizes == sorted(set(sizes), reverse=True)


def test_each_block_reads_in_the_direction_of_most_of_its_words(page):
    blocks = [
        "Python هي لغة برمجة `f(x);`",
        "שלום is the word for peace",
        "- אחד\n- שניים",
        "```\n# שלום\n```",
    ]
    reply = show(page, "\n\n".join(blocks))
    parts = reply.locator("> p, p code, ul, li, pre")
    directions = parts.evaluate_all("all => all.map((each) => getComputedStyle(each).direction)")
    assert directions == ["rtl", "ltr", "ltr", "rtl", "rtl", "rtl", "ltr"]


def test_nothing_makes_a_reply_wider_than_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 1200})
    long = "x" * 200
    blocks = [long, f"`{long}`", f"```{long}\n{long}\n```", f"| {long} |\n|-|", f"$${long}$$", f"${long}$"]
    reply = show(page, "\n\n".join(blocks))
    expect(reply.locator(".katex")).to_have_count(2)
    assert reply.evaluate("reply => reply.scrollWidth") == 360
    expect(reply.get_by_role("button", name="Copy")).to_be_in_viewport(ratio=1)
