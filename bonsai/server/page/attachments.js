// Images and text files that go with a message: by paste, drop or picker.
import { IMAGE_URL, LIMITS, readAttachment } from "./attached-files.js";
import { button, element } from "./dom.js";
import { chosenModel } from "./models.js";

// `input` takes pastes, `dropZone` takes drops, and `list` shows what is attached. `onChange` follows the user's changes.
export function createAttachments({ input, dropZone, list, pickButton, onError, onChange }) {
  let items = [];
  let reads = 0; // under way

  function set(next) {
    items = [...next];
    list.replaceChildren(...items.map((item) => element("div", { className: "attachment" }, ...preview(item), remover(item))));
    list.hidden = !items.length;
  }

  function remover(item) {
    const remove = () => {
      set(items.filter((other) => other !== item));
      onChange();
      input.focus();
    };
    return Object.assign(button("×", remove), { ariaLabel: `Remove ${item.name}` });
  }

  // A file that is refused does not keep the others out.
  async function add(files) {
    const refusals = [];
    reads++;
    for (const file of files) {
      try {
        const item = await readAttachment(file, chosenModel());
        if (items.length >= LIMITS.files) {
          refusals.push(`A message takes ${LIMITS.files} files, so ${file.name} and any after it were left out.`);
          break;
        }
        set([...items, item]);
        onChange();
      } catch (error) {
        refusals.push(`${file.name} ${error.message}`);
      }
    }
    reads--;
    onError(refusals.join(" "));
    input.focus();
  }

  const picker = element("input", { type: "file", multiple: true });
  picker.onchange = () => {
    add([...picker.files]);
    picker.value = ""; // so that the same file can be picked again
  };
  pickButton.onclick = () => picker.click();
  pickButton.title = `Up to ${LIMITS.files} files: images of ${LIMITS.imageMB} MB, text files of ${LIMITS.textMB} MB. Or paste or drop them.`;
  onPastedFiles(input, add);
  onDroppedFiles(dropZone, add);
  list.classList.add("attachments");
  set([]);
  return { get: () => items, set, clear: () => set([]), isReading: () => reads > 0 };
}

function onPastedFiles(input, take) {
  input.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with the text.
    const isRichText = types.includes("text/html") && types.includes("text/plain");
    if (!files.length || isRichText) return;
    event.preventDefault();
    take([...files]);
  });
}

function onDroppedFiles(zone, take) {
  for (const name of ["dragover", "dragleave", "drop"]) {
    zone.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      zone.classList.toggle("dropping", name === "dragover");
      if (name === "drop") take([...event.dataTransfer.files]);
    });
  }
}

const label = (item) => element("span", { title: item.name, dir: "auto" }, item.name);
const picture = (item) => element("img", { src: item.data, alt: item.name });
const preview = (item) => (item.kind === "image" ? [picture(item), label(item)] : [label(item)]);

// A sent message's attachments. Each opens, to show the whole picture or the text.
export function attachmentsView(items = []) {
  const views = items.map((item) => {
    const view = element("details", { className: "attachment" }, element("summary", {}, ...preview(item)));
    const fill = () => view.append(item.kind === "image" ? picture(item) : element("pre", { dir: "auto" }, item.data));
    view.addEventListener("toggle", fill, { once: true });
    return view;
  });
  return element("div", { className: "attachments", hidden: !items.length }, ...views);
}

// The `content` of a chat message. The files come first, and the question about them last.
export function contentOf(text, items = []) {
  const files = items.filter((item) => item.kind === "text").map(quoted);
  const words = [...files, text].filter(Boolean).join("\n\n");
  const images = items.filter((item) => item.kind === "image").map(({ data }) => ({ type: "image_url", image_url: { url: data } }));
  return images.length ? [...images, { type: "text", text: words }] : words;
}

// The fence is longer than any in the file, so that the file cannot end it.
function quoted({ name, data }) {
  const longest = (data.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `File: ${name}\n${fence}\n${data.replace(/\n+$/, "")}\n${fence}`;
}

// Attachments from an imported file, with nothing else that it put in them. Throws if they are not sound.
export function checkedAttachments(value = []) {
  if (!Array.isArray(value)) throw new Error("a message's attachments are not a list");
  return value.map((item) => {
    const { kind, name, data } = item ?? {};
    if (typeof name !== "string" || typeof data !== "string") throw new Error("an attachment lacks its name or its data");
    if (kind !== "text" && !(kind === "image" && IMAGE_URL.test(data))) {
      throw new Error(`the attachment ${name.slice(0, 80)} is neither text nor the data of a PNG, JPEG, GIF or WebP image`);
    }
    return { kind, name, data };
  });
}
