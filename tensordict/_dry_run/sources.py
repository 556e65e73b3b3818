"""From paths to subjects: finding the files that mark something, and importing only those."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from tensordict._dry_run import marks, sandbox
from tensordict._dry_run.checks.failures import first_lines
from tensordict._dry_run.checks.problems import SourceLine
from tensordict._dry_run.checks.watch import is_own
from tensordict._dry_run.findings import Finding, is_ignored
from tensordict._dry_run.marks import Mark, definition_of
from tensordict._dry_run.subjects import Subject

_SKIPPED = {"__pycache__", "node_modules", "site-packages", "build", "dist"}
_IMPORT_SECONDS = 60.0  # At least. Large libraries take far longer to import than a dry run.

_roots: set[Path] = set()  # The folders that files have been imported from.


def files_under(target: str) -> list[Path]:
    """The Python files of a file, a folder or an importable package. It may raise `OSError`."""
    path = Path(target)
    if path.is_file():
        return [path.resolve()]
    if path.is_dir():
        return _walk(path.resolve())
    first, *rest = target.split(".")
    # Only the top package is looked up, since looking deeper would import it.
    spec = importlib.util.find_spec(first) if first.isidentifier() else None
    for root in (spec.submodule_search_locations or [spec.origin or ""]) if spec else ():
        inner = Path(root, *rest)
        for found in (inner, inner.with_suffix(".py")):
            if root and found.exists():
                return files_under(str(found))
    raise FileNotFoundError(f"{target!r} is no file, folder or package")


def _walk(root: Path) -> list[Path]:
    found = []
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if _holds_sources(Path(folder, name)))
        found += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return found


def _holds_sources(folder: Path) -> bool:
    if folder.name.startswith(".") or (folder / "pyvenv.cfg").exists():
        return False
    return folder.name not in _SKIPPED or (folder / "__init__.py").exists()


def load(path: Path, timeout: float) -> tuple[list[Subject], list[Finding]]:
    """The subjects of a file, and what kept any from being found."""
    try:
        written = list(_written_marks(ast.parse(path.read_bytes(), str(path))))
        if not written:
            return [], []
        clock = sandbox.Clock(max(timeout, _IMPORT_SECONDS))
        with sandbox.restoring(), clock.enforced():
            module = _import(path)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Also `SystemExit`, and the time limit.
        return [], _not_imported(path, error)
    subjects, findings = [], []
    for name, line in written:
        place, found = SourceLine(str(path), line), _marks_of(module, name, line)
        subjects += [Subject(mark, place) for mark in found]
        if not found and not is_ignored(place, "not-run"):
            message = (
                f"`{name}` is marked, but importing the file does not define it, so it was not "
                "checked; move it to the top level"
            )
            findings.append(Finding(*place, "not-run", message, name))
    return subjects, findings


def _written_marks(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """The dotted name and the line of each thing that the source marks."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = {a.asname or a.name for node in imports for a in node.names if a.name == "dry_run"}
    if any(a.name == "*" for node in imports for a in node.names):
        names.add("dry_run")
    packages = [a for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names]
    names |= {
        f"{a.asname or 'tensordict'}.dry_run" for a in packages if a.name.startswith("tensordict")
    }

    def is_mark(node: ast.expr) -> bool:
        return ast.unparse(node.func if isinstance(node, ast.Call) else node) in names

    def visit(node: ast.AST, scope: str) -> Iterator[tuple[str, int]]:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            if any(map(is_mark, node.decorator_list)):
                yield scope + node.name, node.lineno
            scope += node.name + ("." if isinstance(node, ast.ClassDef) else ".<locals>.")
        elif isinstance(node, ast.Assign) and is_mark(node.value) and not _marked(node.value):
            names.update(map(ast.unparse, node.targets))  # As in `small = dry_run(d=4)`.
        elif isinstance(node, ast.Call) and not scope and is_mark(node.func) and _marked(node):
            yield ast.unparse(node.args[0]), node.lineno
        for child in ast.iter_child_nodes(node):
            if isinstance(child, (ast.stmt, ast.ExceptHandler, ast.match_case)) or not scope:
                yield from visit(child, scope)

    return visit(tree, "") if names else iter(())


def _marked(node: ast.expr) -> bool:
    """Say whether a call of `dry_run` is given a target, as in `dry_run(model.loss)`."""
    return isinstance(node, ast.Call) and len(node.args) == 1


def _marks_of(module: ModuleType, name: str, line: int) -> list[Mark]:
    own = [m for m in marks.marks_in(module.__name__) if _qualified(m) == name]
    # A name may be defined twice. The code of a function starts at its first decorator.
    starts = [_first_line(mark) for mark in own if _first_line(mark) <= line]
    if starts:
        return [mark for mark in own if _first_line(mark) == max(starts)]
    with contextlib.suppress(AttributeError):
        return marks.marks_on(functools.reduce(getattr, name.split("."), module))
    return []


def _qualified(mark: Mark) -> str:
    return str(definition_of(mark.target).__qualname__)


def _first_line(mark: Mark) -> int:
    definition = definition_of(mark.target)
    return 0 if isinstance(definition, type) else int(definition.__code__.co_firstlineno)


def _import(path: Path) -> ModuleType:
    """Import a file under the name that its package gives it, so that relative imports work."""
    root, name = _module_name(path)
    _put_first(root)
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        if _leads_to(name, root):
            return importlib.import_module(name)
        return _import_as_another(path, root, name)
    finally:
        sys.argv = arguments


def _put_first(root: Path) -> None:
    """Let imports find what lies under `root`, as they would for a script that is run there."""
    # Two experiments may each have their own `utils.py`. The second must not get the first's.
    for file in root.glob("*.py") if sys.path[:1] != [str(root)] else ():
        origin = getattr(sys.modules.get(file.stem), "__file__", None)
        if origin and Path(origin).parent in _roots - {root}:
            del sys.modules[file.stem]
    _roots.add(root)
    here = [] if os.getcwd() in sys.path else [os.getcwd()]
    sys.path[:] = [str(root), *[entry for entry in sys.path if entry != str(root)], *here]


def _module_name(path: Path) -> tuple[Path, str]:
    """The folder to import a file from, and its dotted name from there."""
    root = path.parent
    # A folder without `__init__.py` is a package too, if a relative import climbs through it.
    imports = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)]
    depth = max([0, *[node.level for node in imports]])
    while root != root.parent and (depth > 0 or (root / "__init__.py").exists()):
        root, depth = root.parent, depth - 1
    parts = path.with_suffix("").relative_to(root).parts
    return root, ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


def _leads_to(name: str, root: Path) -> bool:
    """Say whether importing a name gives what lies under `root`, and not a namesake."""
    top = name.partition(".")[0]
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # It is loaded, and has no spec, as `__main__` may not.
        return False
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    wanted = (root / top, root / f"{top}.py")
    return any(place and Path(place).resolve() in wanted for place in places)


def _import_as_another(path: Path, root: Path, name: str) -> ModuleType:
    """Import a file whose name is taken, as by the `model.py` of another folder."""
    alias = f"_dry_run_{abs(hash(root))}"
    if ("." not in name and path.stem != "__init__") or not all(
        map(str.isidentifier, name.split("."))
    ):
        spec = importlib.util.spec_from_file_location(f"{alias}_{name.replace('.', '_')}", path)
        if spec is None or spec.loader is None:
            raise ImportError("it is no Python source file")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    if alias not in sys.modules:
        sys.modules[alias] = ModuleType(alias)
        sys.modules[alias].__path__ = [str(root)]
    return importlib.import_module(f"{alias}.{name}")


def _not_imported(path: Path, error: BaseException) -> list[Finding]:
    frames = traceback.extract_tb(error.__traceback__)
    places = [
        SourceLine(f.filename, f.lineno or 1) for f in frames if is_own(f.filename, str(path))
    ]
    here = [place for place in places if place.path == str(path)]
    reason = f"{type(error).__name__}: {first_lines(error)}"
    if isinstance(error, SyntaxError) and error.filename == str(path):
        here, reason = [SourceLine(str(path), error.lineno or 1)], f"SyntaxError: {error.msg}"
    elif isinstance(error, sandbox.TimeLimit):
        reason = 'it ran past the time limit. Put its work under `if __name__ == "__main__":`'
    elif places and places[-1].path != str(path):
        reason += f" (at {os.path.basename(places[-1].path)}:{places[-1].line})"
    place = here[-1] if here else SourceLine(str(path), 1)
    if is_ignored(place, "import"):
        return []
    return [Finding(*place, "import", f"the file cannot be imported: {reason}")]
