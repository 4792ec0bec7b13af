"""The page's files. They hold nothing private, so they need no key and are served while the model loads."""

from pathlib import Path

from starlette.responses import Response

# Not from `mimetypes`, which on Windows reads the registry, where the types are often wrong.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_HEADERS = {
    # Should a text ever be read as markup, it can neither run nor call another site.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_FOLDER = Path(__file__).with_name("page")


def _find_files() -> dict[str, Path]:
    files = {"/": _FOLDER / "index.html"}
    for path in _FOLDER.rglob("*.*"):
        if path.suffix != ".html":
            files[f"/static/{path.relative_to(_FOLDER).as_posix()}"] = path
    return files


FILES = _find_files()  # by URL path; nothing else on the disk can be asked for


def static_file(url_path: str) -> Response:
    path = FILES[url_path]
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES.get(path.suffix, "text/plain"))
