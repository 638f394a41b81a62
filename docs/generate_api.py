"""Write api.md from the public docstrings: `uv run python docs/generate_api.py`."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import fusion_engine as fe

OUTPUT_PATH = Path(__file__).with_name("api.md")
_HEADER = """# API reference

`docs/generate_api.py` writes this page from the docstrings. [Python](python.md) introduces the API."""
RETURNED_CLASSES = ("Library", "Registration", "Result")  # users never call their constructors
_LIST_SECTIONS = {"Parameters", "Other Parameters", "Returns", "Yields", "Raises", "Attributes"}


def iter_public_objects() -> Iterator[tuple[str, Any]]:
    """Yield each name of the package, and the public methods and properties that its classes define."""
    for name in sorted(fe.__all__, key=lambda name: (name.endswith("Error"), name[0].isupper(), name)):
        yield name, (value := getattr(fe, name))
        for member_name, member in vars(value).items() if inspect.isclass(value) else ():
            is_member = inspect.isfunction(member) or isinstance(member, property | cached_property | classmethod)
            if is_member and not member_name.startswith("_"):
                yield f"{name}.{member_name}", getattr(value, member_name)


def format_signature(name: str, value: Any) -> str:
    """Return the call without annotations, which the docstring gives in words. Only what users call has one."""
    if not callable(value) or name.endswith("Error") or name in RETURNED_CLASSES:
        return ""
    parameters = inspect.signature(value).parameters.values()
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    return f"```text\n{name}{signature.format(max_width=100)}\n```"


def format_section(title: str, body: str) -> str:
    """Convert one NumPy-style section to Markdown."""
    if title in _LIST_SECTIONS:
        body = re.sub(r"^(\S.*?)(?: : (.*))?$", lambda m: f"- `{m[1]}`{f' ({m[2]})' * bool(m[2])}:", body, flags=re.M)
        body = re.sub(r"^    ", "  ", body, flags=re.M)
    body = re.sub(r"^\.\. \[(\d+)\]", r"\1.", body, flags=re.M)
    body = re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", body, flags=re.M)
    return f"**{title}**\n\n{body}"


def render_page() -> str:
    blocks = [_HEADER]
    for name, value in iter_public_objects():
        summary, *sections = map(str.strip, re.split(r"^(.+)\n-{3,}\n", inspect.getdoc(value) or "", flags=re.M))
        blocks += [f"{'#' * (2 + name.count('.'))} `fe.{name}`", format_signature(name, value), summary]
        blocks += map(format_section, sections[::2], sections[1::2])
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
