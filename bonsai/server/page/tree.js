// A chat's messages are a tree. An edit or a retry adds a sibling, which the page calls a version, and removes nothing.
//
//   a message: { id, parent, role, created, content }, where the parent of a first question is null
//   a question may have: attachments
//   a reply may have: reasoning; cutAfter, as its chat had it; and `done`, or `error` and `errorCode`
import { randomId } from "./dom.js";

export const hasText = (message) => Boolean(message.content || message.reasoning);

export class Tree {
  #messages = new Map();
  #childIds = new Map(); // by the parent's id, oldest first

  constructor(messages = []) {
    for (const message of messages) this.put(message);
  }

  put(message) {
    const isNew = !this.#messages.has(message.id);
    this.#messages.set(message.id, message);
    if (!isNew) return;
    const siblings = [...this.children(message.parent), message].sort((a, b) => a.created - b.created);
    this.#childIds.set(message.parent, siblings.map(({ id }) => id));
  }

  get(id) {
    return this.#messages.get(id);
  }

  children(id) {
    return (this.#childIds.get(id) ?? []).map((childId) => this.get(childId));
  }

  // Every message, each after its parent.
  all() {
    const found = this.children(null);
    for (const message of found) found.push(...this.children(message.id));
    return found;
  }

  // A message and its siblings, but for those that are replies with no text and with nothing after them.
  versions(message) {
    return this.children(message.parent).filter(({ id }) => id === message.id || this.#isWorthSeeing(id));
  }

  // From the first question down to `id`.
  pathTo(id) {
    const path = [];
    for (let message = this.get(id); message; message = this.get(message.parent)) path.push(message);
    return path.reverse();
  }

  // The conversation that passes through `id`. Below it, the newest versions are taken.
  branch(id) {
    const branch = this.pathTo(id);
    for (;;) {
      const children = this.children(branch.at(-1)?.id ?? null);
      if (!children.length) return branch;
      branch.push(children.findLast((child) => this.#isWorthSeeing(child.id)) ?? children.at(-1));
    }
  }

  // What must be added for this tree to hold all of `other`. One that has the same text in the same place is not added.
  missingFrom(other) {
    const ownIds = new Map([[null, null]]); // by the id in `other`
    const missing = [];
    const matched = new Set();
    for (const message of other.all()) {
      const parent = ownIds.get(message.parent);
      const twins = this.children(parent).filter((own) => !matched.has(own) && saysTheSame(own, message));
      const twin = twins.find(({ id }) => id === message.id) ?? twins[0];
      const id = twin?.id ?? (this.get(message.id) ? randomId() : message.id);
      ownIds.set(message.id, id);
      if (twin) matched.add(twin);
      else missing.push({ ...message, id, parent });
    }
    return missing;
  }

  #isWorthSeeing(id) {
    const message = this.get(id);
    return message.role === "user" || hasText(message) || this.#childIds.has(id);
  }
}

function saysTheSame(one, another) {
  const said = ({ role, content, reasoning = "", attachments = [] }) =>
    JSON.stringify([role, content, reasoning, attachments.map(({ name, data }) => [name, data])]);
  return said(one) === said(another);
}
