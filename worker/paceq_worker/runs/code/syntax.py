"""Digests of Python source that ignore what cannot change a result: layout, comments, docstrings and paceq's options.

A digest is the same under every version of Python, which the text of `ast.dump` is not.
"""

import ast
import hashlib
from typing import Any

_PACKAGES = ("paceq", "dramatiq")
_CALLS_WITH_OPTIONS = ("paceq.job", "paceq.run", "dramatiq.actor")
_OPTIONS_THAT_SHAPE_RESULTS = ("fn", "items", "setup", "params", "column", None)  # None stands for **options


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def digest_of_module(source: bytes) -> str:
    tree = ast.parse(source)
    # A docstring that the module reads may be a prompt.
    keeps_docstrings = any(isinstance(node, ast.Attribute) and node.attr == "__doc__" for node in ast.walk(tree))
    return digest(_text_of(_Pruner(_imported_names(tree), keeps_docstrings).visit(tree)))


def digests_of_functions(source: str) -> dict[tuple[str, int], str]:
    """The digest of each function, by the `co_name` and `co_firstlineno` of its code. Lambdas on one line share one."""
    found: dict[tuple[str, int], str] = {}
    for node in ast.walk(_Pruner({}, keeps_docstrings=False).visit(ast.parse(source))):
        if isinstance(node, ast.Lambda):
            key = "<lambda>", node.lineno
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            key = node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno
        else:
            continue
        found[key] = digest(found.get(key, "") + _text_of([node.args, node.body]))
    return found


def _imported_names(tree: ast.AST) -> dict[str, str]:
    """The full name of each thing that a module imports from paceq or Dramatiq, by the name that it has there."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {each.asname or each.name: each.name for each in node.names if each.name in _PACKAGES}
        elif isinstance(node, ast.ImportFrom) and node.module in _PACKAGES:
            names |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    return names


class _Pruner(ast.NodeTransformer):
    """Removes docstrings, and whatever a module has only to declare its jobs and their limits."""

    def __init__(self, imported: dict[str, str], keeps_docstrings: bool) -> None:
        self._imported, self._keeps_docstrings = imported, keeps_docstrings

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_docstring = isinstance(node.value, ast.Constant)
        return None if is_docstring and not self._keeps_docstrings else self.generic_visit(node)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST | None:
        node.names = [each for each in node.names if (each.asname or each.name) not in self._imported]
        return node if node.names else None

    visit_ImportFrom = visit_Import

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST | None:
        is_limit = isinstance(node.value, ast.Call) and self._full_name(node.value.func) == "paceq.Limit"
        return None if is_limit else self.generic_visit(node)

    visit_AnnAssign = visit_Assign

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._full_name(node.func) in _CALLS_WITH_OPTIONS:
            node.keywords = [each for each in node.keywords if each.arg in _OPTIONS_THAT_SHAPE_RESULTS]
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        self.generic_visit(node)
        node.decorator_list = [each for each in node.decorator_list if not self._only_declares(each)]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def _only_declares(self, decorator: ast.expr) -> bool:
        if isinstance(decorator, ast.Call) and not (decorator.args or decorator.keywords):
            decorator = decorator.func
        return self._full_name(decorator) in _CALLS_WITH_OPTIONS

    def _full_name(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        return self._imported.get(node.id) if isinstance(node, ast.Name) else None


def _text_of(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(map(_text_of, node))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Some versions of Python put empty pieces in an f-string.
        return "f" + _text_of([each for each in node.values if getattr(each, "value", None) != ""])
    if isinstance(node, ast.AST):
        # Empty fields are left out, since newer versions of Python add some.
        fields = [f"{name}={_text_of(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
        return f"{type(node).__name__}({','.join(fields)})"
    return ascii(node)
