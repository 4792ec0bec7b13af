// The text in a file's bytes, or undefined if they are no text. Windows' tools save UTF-16 with a mark at the start.
export function decodedText(bytes) {
  const mark = String(new Uint8Array(bytes.slice(0, 2)));
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[mark] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    return text.includes("\0") ? undefined : text;
  } catch {
    return undefined;
  }
}
