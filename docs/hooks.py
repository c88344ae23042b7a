"""The MkDocs hooks that add to the site the README, the results' tables and the reference."""

import ast
import dataclasses
import importlib
import inspect
import posixpath
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
AT_THE_ROOT = {
    "README.md": "index.md",
    "WORKSPACE.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
    "benchmarks/README.md": "benchmarks.md",
}
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=#|\)(?!`))")
"""A link's target, unless the link is only quoted as code."""
TABLE = re.compile(r"^\[Table: .*\]\(([\w./-]+)\)$", re.MULTILINE)
"""A line that only links to a file of results. The site shows that file in its place."""


def public_modules() -> Iterator[ModuleType]:
    """Those that have an `__all__`."""
    for package in "bda_jax", "launch":
        for path in sorted((ROOT / package).rglob("*.py"), key=Path.as_posix):
            if re.search("^__all__", path.read_text("utf-8"), re.MULTILINE):
                name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
                yield importlib.import_module(name.removesuffix(".__init__"))


def summary(value: Any) -> str:
    """The first paragraph of a function's or a class's own docstring, for a table's cell."""
    has_own = inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)
    text = inspect.cleandoc(value.__doc__ or "") if has_own else ""
    return cell(text.partition("\n\n")[0])


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def table(headings: str, rows: list[tuple[str, ...]]) -> str:
    lines = [headings, "|".join(["---"] * len(rows[0])), *map(" | ".join, rows)]
    return "".join(f"| {line} |\n" for line in lines) + "\n"


def hooks(config: type) -> list[Any]:
    """A config's `make_*` methods, each from the first class that documents it."""
    from launch.configs import RunConfig

    found: dict[str, Any] = {}
    for base in config.__mro__[: config.__mro__.index(RunConfig)]:
        for name, hook in vars(base).items():
            if name.startswith("make_") and not (name in found and found[name].__doc__):
                found[name] = hook
    return [found[name] for name in sorted(found)]


def hook_row(hook: Any) -> tuple[str, str, str]:
    """The call, the return annotation as it was written, and the summary."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(hook))).body
    arguments = ", ".join(argument.arg for argument in definition.args.args[1:])
    returns = f"<code>{cell(ast.unparse(definition.returns))}</code>"
    return f"`{definition.name}({arguments})`", returns, summary(hook)


def config_tables(config: type) -> str:
    """All of a config's hooks and settings, inherited ones too."""
    calls = [hook_row(hook) for hook in hooks(config)]
    fields = [
        (f"`{field.name}`", f"`{field.default!r}`", cell(field.metadata.get("help", "")))
        for field in dataclasses.fields(config)
    ]
    text = ""
    if calls:
        text += "## Hooks\n\nA subclass overrides these to bring its own models.\n\n"
        text += table("Hook | Returns | Makes", calls)
    return text + "## Settings\n\n" + table("Field | Default | Meaning", fields)


def reference() -> dict[str, str]:
    """Each page's text, by its path."""
    from launch.configs import RunConfig

    pages, modules = {}, []
    for module in public_modules():
        name, rows = module.__name__, []
        for member in module.__all__:
            value = getattr(module, member)
            text = f"---\ntitle: {member}\n---\n::: {name}.{member}\n"
            if inspect.isclass(value) and issubclass(value, RunConfig):
                text += "    options: {members: false, merge_init_into_class: false}\n\n"
                text += config_tables(value)
            elif inspect.isclass(value):
                text += "    options: {inherited_members: true}\n"
            pages[f"reference/{name}/{member}.md"] = text
            rows.append((f"[`{member}`]({member}.md)", summary(value)))
        introduction = f"# {name}\n\n{inspect.getdoc(module)}\n\n"
        pages[f"reference/{name}/index.md"] = introduction + table("Name | Summary", rows)
        modules.append((f"[`{name}`]({name}/index.md)", summary(module)))
    return {"reference/index.md": "# Reference\n\n" + table("Module | Summary", modules), **pages}


def page_of(path: str) -> str:
    """Where a file of the repository is shown in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return AT_THE_ROOT.get(path, f"source/{path}.md")


def relinked(path: str, pages: dict[str, str]) -> str:
    """A page whose links work in the site as they do in a clone. Linked code joins `pages`."""

    def link(match: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match[0]))
        if (ROOT / target).is_dir():
            target = min((ROOT / target).glob("*.md")).relative_to(ROOT).as_posix()
        if page_of(target).startswith("source/"):
            code, kind = (ROOT / target).read_text("utf-8"), Path(target).suffix[1:]
            pages[page_of(target)] = f"# {target}\n\n````{kind}\n{code}````\n"
        return posixpath.relpath(page_of(target), posixpath.dirname(page_of(path)) or ".")

    def included(match: re.Match[str]) -> str:
        return ((ROOT / path).parent / match[1]).read_text("utf-8")

    return LINK.sub(link, TABLE.sub(included, (ROOT / path).read_text("utf-8")))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = reference()
    written = [file.src_uri for file in files.documentation_pages()]
    for path in [*AT_THE_ROOT, *(f"docs/{page}" for page in written)]:
        pages[page_of(path)] = relinked(path, pages)
    for path, text in pages.items():
        if path in written:
            files.remove(files.src_uris[path])
        files.append(File.generated(config, path, content=text))

    def under(folder: str) -> list[str]:
        return [path for path in pages if posixpath.dirname(path) == folder]

    names = [module.__name__ for module in public_modules()]
    modules = [{name: under(f"reference/{name}")} for name in names]
    config.nav = [*config.nav, {"Reference": ["reference/index.md", *modules]}]
    return files
