"""Images and text files in a message, and that no text runs as HTML or loads anything."""

import base64
import io
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.page.chatting import (
    answers,
    attach,
    chat_of,
    converse,
    expect_attached,
    file,
    file_of,
    hold_after,
    import_file,
    open_tab,
    press,
    release,
)
from tests.page.support import PageServer, ask, visit, wait_until_connected

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><style>*{color:red}</style>'
# Each address is on the test's own server, where a request for it would be noticed.
REPLY = (
    f"{MARKUP}\n\n# {MARKUP}\n\n| {MARKUP} |\n|-|\n\n`{MARKUP}`\n\n```html {MARKUP}\n{MARKUP}\n```\n\n"
    '[a](javascript:window.ran=1) [b](data:text/html,x) <javascript:window.ran=1> ![c](URL/fetched "<i>")\n\n'
    r"$\href{javascript:window.ran=1}{d}$ $\includegraphics{URL/fetched}$ $\htmlId{ran}{e}$ "
    rf"\(\text{{{MARKUP}}}\) \(\unknown {MARKUP}\)"
)
GIVE_FILES = """(target, [kind, files]) => {
  const data = new DataTransfer();
  for (const { name, mimeType, bytes } of files) {
    data.items.add(new File([new Uint8Array(bytes)], name, { type: mimeType }));
  }
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


@pytest.fixture(scope="module")
def server(standin, projector):
    model = standin(vision=True, script=(b"</think>", b"Seen."))
    with PageServer(model, "--mmproj", projector(), "--image-tokens", 64) as server:
        yield server


@pytest.fixture
def page(new_tab, server):
    return open_tab(new_tab, server.url)


def picture(name="red.png", image=None, **options):
    data, kind = io.BytesIO(), name.rpartition(".")[2]
    (image or Image.new("RGB", (64, 32), "red")).save(data, kind, **options)
    return file(name, data.getvalue(), f"image/{kind}")


def give(page, kind, selector, *files):
    plain = [
        {"name": each["name"], "mimeType": each["mimeType"], "bytes": [*each["buffer"]]} for each in files
    ]
    page.locator(selector).evaluate(GIVE_FILES, [kind, plain])


def sent_content(page, text):
    ask(page, text)
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    return page.requests_sent[-1]["messages"][-1]["content"]


def image_bytes(part):
    return base64.b64decode(part["image_url"]["url"].partition(",")[2])


def test_files_come_by_picker_paste_and_drop_and_stay_with_their_message(page):
    attach(page, file("a.md", b"```\ncode\n```\n"), file("unwanted.txt", b"No"))
    expect_attached(page, ["a.md", "unwanted.txt"])
    page.get_by_label("Remove unwanted.txt").click()
    give(page, "paste", "#draft", picture())
    expect_attached(page, ["a.md", "red.png"])
    give(page, "drop", "#scroller", file("Makefile", b"all:"))
    expect_attached(page, ["a.md", "red.png", "Makefile"])

    image, text = sent_content(page, "Well?")
    assert image_bytes(image) == picture()["buffer"]
    assert text["text"] == "File: a.md\n````\n```\ncode\n```\n````\n\nFile: Makefile\n```\nall:\n```\n\nWell?"
    expect_attached(page, [])
    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 64)
    page.locator(".user summary").last.click()
    expect(page.locator(".user pre")).to_have_text("all:")


def test_a_text_file_reads_the_same_however_it_was_saved(page):
    text = "größe;茶\n1;\ufffd\n"
    saved = [text.encode(), text.encode("utf-8-sig"), text.encode("utf-16"), text[:-1].encode()]
    saved += [text.replace("\n", ending).encode() for ending in ("\r\n", "\r")]
    attach(page, *(file("a.csv", data, "application/vnd.ms-excel") for data in saved))
    expect_attached(page, ["a.csv"] * len(saved))
    assert sent_content(page, "") == "\n\n".join([f"File: a.csv\n```\n{text}```"] * len(saved))


def test_a_large_photo_is_sent_smaller_and_upright_and_other_formats_as_jpeg(page):
    photo = Image.frombytes("L", (3000, 2000), random.Random(1).randbytes(6_000_000))
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    attach(page, picture("photo.jpeg", photo, exif=exif), picture("old.bmp"))
    expect_attached(page, ["photo.jpeg", "old.bmp"])
    sent = [Image.open(io.BytesIO(image_bytes(part))) for part in sent_content(page, "")[:2]]
    assert [(image.format, image.size) for image in sent] == [("JPEG", (1672, 2508)), ("JPEG", (64, 32))]


def test_a_picture_goes_by_its_bytes_and_not_by_its_name(page):
    misnamed = [file("a.jpg", picture(name)["buffer"], "image/jpeg") for name in ("red.png", "red.bmp")]
    attach(page, *misnamed, file("download", picture()["buffer"]))
    expect_attached(page, ["a.jpg", "a.jpg", "download"])
    sent = [Image.open(io.BytesIO(image_bytes(part))) for part in sent_content(page, "")[:3]]
    assert [image.format for image in sent] == ["PNG", "JPEG", "PNG"]


def test_a_refusal_names_the_file_and_the_cause_and_keeps_the_rest(page, tmp_path):
    page.fill("#draft", "Typed")
    refusals = [
        (file("long.txt", b"x" * 1_000_001), "is too large. The limit is 30 MB for an image and 1 MB"),
        (file("torn.png", picture()["buffer"][:30], "image/png"), "is damaged"),
        (file("paper.pdf", b"%PDF-1.4\n"), "is neither an image nor UTF-8 text"),
        (file("latin.txt", "größe".encode("cp1252")), "is neither an image nor UTF-8 text"),
        (file("nothing.txt", b""), "is empty"),
    ]
    attach(page, *(refused for refused, _ in refusals), file("good.txt", b"x" * 1_000_000))
    for refused, cause in refusals:
        expect(page.locator("#notice")).to_contain_text(f"{refused['name']} {cause}")
    expect_attached(page, ["good.txt"])

    with (tmp_path / "huge.png").open("wb") as huge:
        huge.truncate(30_000_001)
    attach(page, huge.name)
    expect(page.locator("#notice")).to_contain_text("huge.png is too large")

    attach(page, *(file(f"{number}.txt", b"x") for number in range(2, 11)))
    expect(page.locator("#notice")).to_contain_text("takes 8 files, so 9.txt and any after it were left out")
    expect(page.locator("#attached .attachment")).to_have_count(8)
    expect(page.locator("#draft")).to_have_value("Typed")


def test_a_question_is_not_sent_without_the_file_that_is_being_read(page):
    page.evaluate("""() => {
      const decode = createImageBitmap;
      const allowed = new Promise((resolve) => (window.allowDecoding = resolve));
      window.createImageBitmap = (image) => allowed.then(() => decode(image));
    }""")
    give(page, "paste", "#draft", picture())
    ask(page, "What is this?")
    expect(page.locator("#notice")).to_contain_text("still being read")
    page.evaluate("allowDecoding()")
    expect_attached(page, ["red.png"])
    expect(page.locator("#notice")).to_be_hidden()
    image, _ = sent_content(page, "What is this?")
    assert image_bytes(image) == picture()["buffer"] and len(page.requests_sent) == 1


def test_a_chat_that_is_larger_than_the_server_takes_can_go_on(
    new_tab, serve, standin, projector, monkeypatch
):
    monkeypatch.setenv("BONSAI_MAX_REQUEST_SIZE", "1000000")
    model = standin(vision=True, script=(b"</think>", b"Seen", b"."))
    page = open_tab(new_tab, serve(model, "--mmproj", projector(), "--image-tokens", 64).url)
    noise = picture("noise.png", Image.frombytes("L", (700, 700), random.Random(1).randbytes(490_000)))

    def ask_about(text, *files):
        wait_until_connected(page)
        attach(page, *files)
        expect_attached(page, [each["name"] for each in files])
        converse(page, text)

    # Another chat's reply ends with the socket, but not for being too large.
    hold_after(page, 1)
    ask(page, "Small")
    expect(answers(page)).to_have_text(["Seen"])
    press(page, "New chat")
    ask_about("Both", noise, noise)
    expect(page.locator(".assistant .advice")).to_contain_text("raise the server's max_request_size")
    press(page, "Small")
    expect(page.locator(".failure:visible")).to_contain_text("the connection was lost")
    release(page)

    press(page, "New chat")
    ask_about("First", noise)
    ask_about("Second", noise)
    expect(page.locator(".failure:visible")).to_contain_text("larger than the server takes")
    wait_until_connected(page)
    press(page, "Leave out older messages and retry")
    expect(answers(page)).to_have_text(["Seen.", "Seen."])
    expect(page.locator(".cut + .user .text")).to_have_text("Second")


def test_a_model_that_cannot_see_takes_text_files_only(page, serve, standin):
    model = standin()
    visit(page, serve(model).url)
    attach(page, picture(), file("a.txt", b"Words"))
    expect(page.locator("#notice")).to_have_text(
        f"red.png was not attached, because {model.stem} cannot see images."
    )
    expect_attached(page, ["a.txt"])


def test_no_text_runs_as_html_or_loads_anything(page, serve, standin):
    server = serve(standin(script=(b"</think>", MARKUP.encode())))
    paths = []
    page.on("request", lambda request: paths.append(request.url.removeprefix(server.url)))
    visit(page, server.url)
    drawing = f'<svg xmlns="http://www.w3.org/2000/svg"><image href="{server.url}/fetched"/>{MARKUP}</svg>'
    attach(
        page,
        file(MARKUP.replace("/", ""), MARKUP.encode(), "text/html"),
        file("a.svg", drawing.encode(), "image/svg+xml"),
    )
    expect(page.locator("#attached .attachment")).to_have_count(2)
    ask(page, MARKUP)
    expect(page.locator(".content")).to_have_text(MARKUP)
    for summary in page.locator(".user summary").all():
        summary.click()
    expect(page.locator(".user :is(pre, .text)")).to_have_text([MARKUP, drawing, MARKUP])
    assert page.locator("#messages :is(img, script, style, svg)").count() == 0

    reply = {"role": "assistant", "content": REPLY.replace("URL", server.url)}
    import_file(page, file_of(chat_of({"role": "user", "content": "Imported"}, reply)))
    page.get_by_role("button", name="Imported", exact=True).click()
    expect(page.locator(".katex")).to_have_count(4)
    expect(page.locator(".hljs-tag").first).to_be_visible()
    assert page.locator("#messages :is(img, script, style, i, mglyph, [onerror])").count() == 0
    links = page.locator("#messages [href]").evaluate_all(
        "all => all.map((each) => each.getAttribute('href'))"
    )
    assert links == [server.url + "/fetched"]
    assert page.evaluate("window.ran") is None
    assert not {"/x", "/fetched"} & set(paths)


@pytest.mark.parametrize("data", ["/fetched.png", "data:image/svg+xml;base64,AAAA"])
def test_an_imported_image_must_be_the_data_of_a_picture(page, data):
    attachments = [{"kind": "image", "name": "a.png", "data": data}]
    import_file(page, file_of(chat_of({"role": "user", "content": "Look", "attachments": attachments})))
    expect(page.locator("#list-notice")).to_contain_text("the attachment a.png is neither text nor the data")
