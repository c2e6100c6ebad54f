"""The one HTML file. It holds its scripts and styles, and its policy lets it ask no other host for anything."""

import base64
import functools
import hashlib
import html
import json
import re
from importlib import resources
from typing import Any

from perdure.formatting import printable, strict_json

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";$', re.M)


def _asset(name: str) -> str:
    return (resources.files("perdure.report") / "assets" / name).read_text("utf-8")


def _joined(name: str, found: dict[str, str]) -> dict[str, str]:
    """Each module after those that it imports. In one script they share a scope, so no two may define one name."""
    if name not in found:
        for other in _IMPORT.findall(text := _asset(name)):
            _joined(other, found)
        found[name] = re.sub(r"^export ", "", _IMPORT.sub("", text), flags=re.M)
    return found


@functools.cache
def _scripts() -> tuple[str, str]:
    plotly = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    return plotly, "\n".join(['"use strict";', "{", *_joined("app.js", {}).values(), "}"])


def compact(view: dict[str, Any] | None) -> str:
    try:
        return json.dumps(view, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return strict_json(view)


def render(title: str, view: dict[str, Any] | None) -> bytes:
    """Without a `view`, the page asks its server for one."""
    hashes = [f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in _scripts()]
    policy = f"default-src 'none'; script-src {' '.join(hashes)}; style-src 'unsafe-inline'; img-src data: blob:"
    policy += " 'self'" if view is None else ""
    policy += "; base-uri 'none'; form-action 'none'" + ("; connect-src 'self'" if view is None else "")
    data = compact(view).replace("<", "\\u003c")
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">',
        f"<title>{html.escape(printable(title))} · Perdure</title>\n<style>{_asset('page.css')}</style>",
        (
            '<body>\n<noscript>This page needs JavaScript. "perdure report --format markdown" prints its '
            "tables.</noscript>"
        ),
        f'<script type="application/json" id="view">{data}</script>',
        *(f"<script>{script}</script>" for script in _scripts()),
    ]
    return "\n".join(parts).encode()
