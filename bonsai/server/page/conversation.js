// The open chat's messages on the page. A message keeps its element for as long as it is shown.
import { chat } from "./chat.js";
import { button, byId, element } from "./dom.js";
import { whenInView } from "./in-view.js";
import { questionView, replyView } from "./message.js";
import { replies } from "./replies.js";

const FORMATTED_AT_ONCE = 8; // the last messages; earlier ones are plain text until they come near the screen
const list = byId("messages");
const scroller = byId("scroller");
const cutLine = element(
  "p",
  { className: "cut" },
  "The model no longer reads the messages above.",
  button("Include them again", () => chat.includeAll()),
);
let views = new Map(); // by the message's id
let follows = true;

function newView(message, isRecent) {
  const view = message.role === "user" ? questionView(message) : replyView();
  view.node.dataset.id = message.id;
  if (view.format && isRecent) view.format();
  else if (view.format) whenInView(view.node, view.format);
  return view;
}

function show() {
  const { branch, cutAfter, tree } = chat;
  const earlier = views;
  const nodes = [];
  views = new Map();
  for (const [index, message] of branch.entries()) {
    const view = earlier.get(message.id) ?? newView(message, branch.length - index <= FORMATTED_AT_ONCE);
    view.update({ message, versions: tree.versions(message), frame: replies.frameOf(chat.id, message.id), cutAfter });
    views.set(message.id, view);
    nodes.push(view.node);
    if (message.id === cutAfter) nodes.push(cutLine);
  }
  place(nodes);
  byId("welcome").hidden = branch.length > 0 || !chat.drafts;
}

// Nodes that stay are not moved, so their focus and any selection in them stay too.
function place(nodes) {
  const staying = new Set(nodes);
  for (const node of [...list.children]) {
    if (!staying.has(node)) node.remove();
  }
  let next = list.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = node.nextElementSibling;
    else list.insertBefore(node, next);
  }
}

// Shows a message of the open chat, on whatever branch it is. Returns its element.
export async function reveal(messageId) {
  follows = false;
  if (!views.has(messageId)) await chat.show(messageId);
  const node = views.get(messageId)?.node;
  node?.scrollIntoView({ block: "nearest" });
  return node;
}

list.addEventListener("choose-version", async ({ detail: { id, label } }) => {
  const node = await reveal(id);
  const arrows = [...(node?.querySelectorAll(".versions button:enabled") ?? [])];
  (arrows.find((arrow) => arrow.ariaLabel === label) ?? arrows[0])?.focus();
});

// The view follows the reply until the reader scrolls up, and again once they are back at the end.
let lastTop = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  follows = atEnd || (follows && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
function follow() {
  if (!follows) return;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}
const resizes = new ResizeObserver(follow);
resizes.observe(scroller);
resizes.observe(list);

chat.addEventListener("change", show);
chat.addEventListener("leave", show);
for (const name of ["open", "ask"]) {
  chat.addEventListener(name, () => {
    follows = true;
    requestAnimationFrame(follow);
  });
}
