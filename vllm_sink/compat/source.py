"""Digests of the definitions in a vLLM installation or wheel, read without importing it."""

import ast
import functools
import hashlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

ABSENT, PRESENT = "absent", "present"


class SourceTree:
    def __init__(self, root: Path | zipfile.Path) -> None:
        """`root` holds the package's folder."""
        self._root = root
        self._parse = functools.cache(lambda module: ast.parse(self._read(module) or b""))

    def file_digest(self, module: str) -> str:
        content = self._read(module)
        return ABSENT if content is None else _digest(content)

    def digest(self, target: str) -> str:
        """Of the target's syntax tree, so comments, docstrings and layout do not count.

        A name that the module only imports, or that is a submodule, is merely `PRESENT`.
        """
        module, _, path = target.partition(":")
        nodes = self.find(target)
        if definitions := [node for node in nodes if not isinstance(node, ast.alias)]:
            return _digest(_spell(definitions).encode())
        return PRESENT if nodes or self._read(f"{module}.{path}".rstrip(".")) is not None else ABSENT

    def find(self, target: str) -> list[ast.AST]:
        """Every node that binds the name: overloads and branches may give several."""
        module, _, path = target.partition(":")
        nodes: list[ast.AST] = [self._parse(module)]
        for name in path.split(".") if path else ():
            nodes = [node for scope in nodes for bound, node in bindings(scope) if bound == name]
        return nodes

    def _read(self, module: str) -> bytes | None:
        stem = module.replace(".", "/")
        files = (self._root / f"{stem}.py", self._root / f"{stem}/__init__.py")
        return next((file.read_bytes() for file in files if file.is_file()), None)


def bindings(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The names that a module or class binds, each with the node that does so."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node
            case ast.Assign(targets=[ast.Name(id=name), *_]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name, node
            case ast.alias():
                yield node.asname or node.name, node
            case ast.stmt() | ast.ExceptHandler():
                yield from bindings(node)


def _spell(node: object) -> str:
    """Like `ast.dump`, but the same under every Python: newer ones add empty fields and f-string parts."""
    match node:
        case list():
            return ",".join(filter(None, ("-" if item is None else _spell(item) for item in node)))
        case None | ast.Expr(value=ast.Constant(value=str())):
            return ""
        case ast.Constant():
            return ascii(node.value)
        case ast.JoinedStr():
            return f"f({_spell([part for part in node.values if getattr(part, 'value', None) != ''])})"
        case ast.AST():
            fields = (f"{name}({text})" for name, value in ast.iter_fields(node) if (text := _spell(value)))
            return f"{type(node).__name__}({''.join(fields)})"
    return ascii(node)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
