"""The keywords that the imported library's signatures and docstrings name."""

import importlib
import inspect
import re

MODULES = ("", ".nn", ".nn.distributions", ".utils", ".functional", ".memmap", ".store")
SECTION = re.compile(r"(?i)^(keyword )?(args|arguments|parameters):$")
ARGUMENT = re.compile(r"^(\w+) *(\(.*|:.*)$")


def documented(function):
    """The names under the `Args:` and `Keyword Args:` headings of a docstring."""
    heading, margin = None, None
    for line in (inspect.getdoc(function) or "").splitlines():
        text, indent = line.strip(), len(line) - len(line.lstrip())
        if SECTION.match(text):
            heading, margin = indent, None
        elif text and heading is not None:
            margin = indent if margin is None else margin
            if indent <= heading:
                heading = None
            elif indent == margin and (match := ARGUMENT.match(text)):
                yield match[1]


def describe(function):
    try:
        target = function.__init__ if inspect.isclass(function) else function
        parameters = inspect.signature(target).parameters.values()
        outer = inspect.signature(target, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return None
    # A wrapper may take keywords of its own.
    named = [
        p.name for p in (*parameters, *outer) if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    starred = {p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    # Without `**kwargs`, a documented name that the signature lacks is a slip of the docstring.
    behind = [name for name in documented(function) if name not in starred] if open_ended else []
    return {"keywords": sorted({*named, *behind} - {"self", "cls"}), "open": open_ended}


def keywords():
    """For each public function, class and method: its keywords, and whether it takes any other."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module("tensordict" + suffix)
        for name in getattr(module, "__all__", ()):
            thing = getattr(module, name, None)
            members = dir(thing) if inspect.isclass(thing) else ()
            routines = {f"{name}.{m}": getattr(thing, m, None) for m in members if m[0] != "_"}
            for path, function in {name: thing, **routines}.items():
                own = (getattr(function, "__module__", None) or "").startswith("tensordict")
                if callable(function):
                    # What is inherited from torch or Python counts only as being there.
                    described = describe(function) if own else None
                    found[f"{module.__name__}.{path}"] = described
    return found
