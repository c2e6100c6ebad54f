"""The one HTML file. It holds its scripts and styles, and its policy lets it ask no other host for anything."""

import base64
import functools
import hashlib
import html
import json
from importlib import resources
from typing import Any

from perdure.formatting import printable, strict_json

#: In the order in which they need each other.
_SCRIPTS = ("elements.js", "charts.js", "curves.js", "overview.js", "run.js", "app.js")


def _asset(name: str) -> str:
    return (resources.files("perdure.report") / "assets" / name).read_text("utf-8")


@functools.cache
def _scripts() -> tuple[str, str]:
    plotly = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    return plotly, '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))


def compact(view: dict[str, Any] | None) -> str:
    try:
        return json.dumps(view, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return strict_json(view)


def render(title: str, view: dict[str, Any] | None) -> bytes:
    """Without a `view`, the page asks its server for one."""
    hashes = [f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in _scripts()]
    policy = f"default-src 'none'; script-src {' '.join(hashes)}; style-src 'unsafe-inline'; img-src data: blob:"
    policy += "; base-uri 'none'; form-action 'none'" + ("; connect-src 'self'" if view is None else "")
    data = compact(view).replace("<", "\\u003c")
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">',
        f"<title>{html.escape(printable(title))} · Perdure</title>\n<style>{_asset('page.css')}</style>",
        '<body>\n<noscript>This page needs JavaScript. "perdure report --format markdown" gives its tables.</noscript>',
        f'<script type="application/json" id="view">{data}</script>',
        *(f"<script>{script}</script>" for script in _scripts()),
    ]
    return "\n".join(parts).encode()
