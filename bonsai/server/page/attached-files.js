// Reads a file into an attachment: {kind: "image" | "text", name, data}. `data` is a data: URL, or the text.
import { decodedText } from "./decode.js";

const MB = 1_000_000;
export const LIMITS = { files: 8, imageMB: 30, textMB: 1 };
// Every turn sends the chat's images again, in one request of bounded size. So large ones are sent smaller.
const UNCHANGED_IMAGE_BYTES = 1 * MB;
const MOST_PIXELS = 4096 * 32 * 32; // all that the highest `image_tokens` can use
export const IMAGE_URL = /^data:image\/(png|jpeg|gif|webp);base64,[\w+/=]*$/;

// The formats that the server reads, by their first bytes. A file's name and type may say otherwise.
const SIGNATURES = { png: /^\x89PNG/, jpeg: /^\xff\xd8\xff/, gif: /^GIF8[79]a/, webp: /^RIFF.{4}WEBP/s };

// Throws an error whose message goes on from the file's name.
export async function readAttachment(file, model) {
  const start = String.fromCharCode(...new Uint8Array(await read(file.slice(0, 12), "readAsArrayBuffer")));
  const format = Object.keys(SIGNATURES).find((name) => SIGNATURES[name].test(start));
  // An SVG file is text, which a model can read.
  const kind = format || /^image\/(?!svg)/.test(file.type) ? "image" : "text";
  if (kind === "image" && model.sees === false) throw new Error(`was not attached, because ${model.name} cannot see images.`);
  const limitMB = kind === "image" ? LIMITS.imageMB : LIMITS.textMB;
  if (file.size > limitMB * MB) {
    throw new Error(`is too large. The limit is ${LIMITS.imageMB} MB for an image and ${LIMITS.textMB} MB for a text file.`);
  }
  return { kind, name: file.name, data: await (kind === "image" ? readImage(file, format) : readText(file)) };
}

function read(file, method) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("cannot be opened. If it is a folder, attach the files in it."));
    reader[method](file);
  });
}

async function readText(file) {
  const text = decodedText(await read(file, "readAsArrayBuffer"));
  if (text === undefined || text.startsWith("%PDF-")) {
    throw new Error("is neither an image nor UTF-8 text. Save it as UTF-8 text, or paste its words.");
  }
  if (!text.trim()) throw new Error("is empty.");
  return text.replace(/\r\n?/g, "\n");
}

async function readImage(file, format) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("is damaged, or in a format that this browser cannot read. Save it as PNG or JPEG.");
  });
  try {
    const isSmall = file.size <= UNCHANGED_IMAGE_BYTES && bitmap.width * bitmap.height <= 4 * MOST_PIXELS;
    const sent = format && isSmall ? new Blob([file], { type: `image/${format}` }) : await asJpeg(bitmap);
    return await read(sent, "readAsDataURL");
  } finally {
    bitmap.close();
  }
}

function asJpeg(bitmap) {
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  // White goes behind what is transparent, as on the server.
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.convertToBlob({ type: "image/jpeg", quality: 0.85 });
}
