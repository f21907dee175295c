"""The Jinja environment and the static files."""

from base64 import b64encode
from functools import cache, lru_cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from twisted.internet.interfaces import IReactorTime

from bridge import __version__
from bridge.admin.console import formatting
from bridge.admin.console.charts import get_mean_wait
from bridge.admin.console.messages import render_markdown
from bridge.admin.operators import Role
from bridge.admin.pacing import collect_in_slices

STATIC_MEDIA_TYPES = {
    "console.css": "text/css; charset=utf-8",
    "console.js": "text/javascript; charset=utf-8",
    "login.js": "text/javascript; charset=utf-8",
    "logo.svg": "image/svg+xml",
}
MAX_CACHED_RESULTS = 1024


@cache
def read_static_file(name: str) -> bytes:
    return files("bridge.admin.console").joinpath("static", name).read_bytes()


@cache
def get_static_url(name: str) -> str:
    """The URL changes with the content, so browsers may cache it indefinitely."""
    return f"/static/{name}?v={sha256(read_static_file(name)).hexdigest()[:12]}"


async def render_template(clock: IReactorTime, name: str, /, **variables: object) -> str:
    """Render in slices. A macro is one step, so a long table belongs in a page or an included template."""
    return "".join(await collect_in_slices(clock, _get_environment().get_template(name).generate(variables)))


def render_macro(template_name: str, macro_name: str, *arguments: object) -> str:
    macro = getattr(_get_environment().get_template(template_name).module, macro_name)
    # `Markup` is a subclass of str, which msgspec does not encode.
    return str(macro(*arguments))


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("bridge.admin.console"),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda data: b64encode(data).decode(),
        "duration": formatting.format_duration,
        "json": formatting.format_json,
        "markdown": render_markdown,
        "mean_wait": get_mean_wait,
        "number": formatting.format_count,
        "size": formatting.format_size,
        "time": formatting.format_time,
    }
    environment.globals |= {
        "Role": Role,
        # For macros whose output depends only on their arguments, which must be hashable.
        "memoize": lru_cache(MAX_CACHED_RESULTS),
        "static_url": get_static_url,
        "url": lru_cache(MAX_CACHED_RESULTS)(formatting.build_url),
        "version": __version__,
    }
    return environment
