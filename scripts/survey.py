"""Finds the code of the installed vLLM that the plugin patches, overrides or copies."""

import ast
import inspect
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

import vllm_sink
from vllm_sink import cpu_mode
from vllm_sink.compat import index
from vllm_sink.compat.patch import Patch, owner_of
from vllm_sink.compat.record import Entry, Record
from vllm_sink.compat.source import ABSENT, PRESENT, SourceTree, bindings

PACKAGE = Path(vllm_sink.__file__).parent
OURS = SourceTree(PACKAGE.parent)
PREFIX = "vllm_sink."


class Survey:
    """Modules of the plugin go by their names without the package's, as in the index."""

    def __init__(self) -> None:
        os.environ[cpu_mode.CPU_MODE_VARIABLE] = "1"
        cpu_mode.prepare()
        vllm = import_module("vllm")
        self._vllm = SourceTree(Path(inspect.getfile(vllm)).parents[1])
        # First, because it replaces parts of torch that vLLM's GPU modules bind on import.
        import_module(PREFIX + "cpu.worker")
        self._modules = {name: import_module(PREFIX + name) for name in _module_names()}
        self._patches: dict[str, Patch] = {
            name: module.PATCH for name, module in self._modules.items() if "PATCH" in vars(module)
        }
        self.problems = list(self._check_declarations())
        self.record = self._make_record(vllm.__version__.partition("+")[0])

    def lost_overrides(self, earlier: Record) -> list[str]:
        """Methods of ours that overrode something which this vLLM no longer has. Nothing would call them."""
        present = [entry for entry in self.record.entries if entry.digest != ABSENT]
        overriding = {(user, _member(entry)) for entry in present for user in entry.users}
        return [
            f"{user} overrides {entry.target}, which is gone. Rename or remove the override."
            for entry in earlier.entries
            if entry.digest != ABSENT and self._vllm.digest(entry.target) == ABSENT
            for user in self._modules.keys() & entry.users
            if (user, _member(entry)) not in overriding
            if any(_member(entry) in _members(cls) for cls in _classes(self._modules[user]))
        ]

    def _make_record(self, version: str) -> Record:
        optional = sorted(name for name, patch in self._patches.items() if not patch.is_required)
        helpers = {helper for name in optional for helper in _with_helpers(name)}
        users, hashed = defaultdict(set), set()
        for user in {*optional, *(self._modules.keys() - helpers)}:
            for name in _with_helpers(user) if user in optional else [user]:
                read = {*self._declared(name), *_overridden(self._modules[name], self._vllm)}
                hashed |= read
                # Elsewhere a lost import stops the policy by itself, and names what is missing.
                for target in {*read, *(_imported(name, "vllm") if user in optional else ())}:
                    users[target].add(user)
        entries = sorted(
            Entry(target, self._vllm.digest(target) if target in hashed else PRESENT, tuple(sorted(names)))
            for target, names in users.items()
        )
        file_digests = {entry.module: self._vllm.file_digest(entry.module) for entry in entries}
        return Record(version, optional, file_digests, entries)

    def _declared(self, name: str) -> Iterator[str]:
        """Each declared target, and the place that defines it if it is inherited or imported."""
        targets = list(getattr(self._modules[name], "RELIES_ON", ()))
        if patch := self._patches.get(name):
            targets += [*patch.wraps, *patch.changes]
        for target in filter(_is_vllms, targets):
            yield target
            if self._vllm.digest(target) in (ABSENT, PRESENT):
                yield from self._origins(name, target)

    def _origins(self, user: str, target: str) -> list[str]:
        owner, member = owner_of(target)
        if not hasattr(owner, member):
            self.problems.append(f"{user} names {target}, which this vLLM does not have.")
        elif inspect.isclass(owner):
            return _definitions(owner.__mro__, member, self._vllm)
        elif inspect.isfunction(found := inspect.unwrap(getattr(owner, member))):
            return list(filter(_is_vllms, [f"{found.__module__}:{found.__qualname__}"]))
        return []

    def _check_declarations(self) -> Iterator[str]:
        listed = Counter(index.ALL)
        for name in sorted({*listed, *self._patches}):
            if listed[name] != 1 or name not in self._patches:
                yield f"{name} must both declare a PATCH and be listed once in compat/index.py."
        wrapped = Counter(target for patch in self._patches.values() for target in patch.wraps)
        yield from (f"{target} is wrapped {count} times." for target, count in wrapped.items() if count > 1)
        for name, patch in self._patches.items():
            if not name.startswith("cpu.") and not all(map(_is_vllms, [*patch.wraps, *patch.changes])):
                yield f"{name} patches another library than vLLM, which others in the process may use."
        for name in sorted(self._modules.keys() - self._patches.keys()):
            if _changes_objects_in_place(name):
                yield f"{name} calls overriding() or sets __class__, so it must declare a PATCH."


def _module_names() -> list[str]:
    """The tools only call vLLM, in a process of their own, and fail aloud."""
    paths = (path.relative_to(PACKAGE).with_suffix("") for path in PACKAGE.rglob("*.py"))
    names = (".".join(path.parts).removesuffix(".__init__") for path in paths if path.parts[0] != "tools")
    return sorted(name for name in names if name != "__init__")


def _nodes(name: str) -> Iterator[ast.AST]:
    return ast.walk(OURS.find(PREFIX + name)[0])


def _is_vllms(name: str) -> bool:
    return name.replace(":", ".").split(".")[0] == "vllm"


def _imported(name: str, package: str) -> Iterator[str]:
    for node in _nodes(name):
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith(package + "."):
            yield from (f"{node.module}:{alias.name}" for alias in node.names)


def _with_helpers(name: str) -> set[str]:
    """An optional patch stands or falls with the modules in speedups/ that it imports."""
    imported = (target.partition(":")[0] for target in _imported(name, PREFIX + "speedups"))
    return {name}.union(*(_with_helpers(module.removeprefix(PREFIX)) for module in imported))


def _changes_objects_in_place(name: str) -> bool:
    for node in _nodes(name):
        match node:
            case ast.Call(func=ast.Name(id="overriding")) | ast.Attribute(attr="__class__", ctx=ast.Store()):
                return True
    return False


def _classes(scope: ModuleType | type) -> Iterator[type]:
    module = scope.__module__ if inspect.isclass(scope) else scope.__name__
    for value in vars(scope).values():
        if inspect.isclass(value) and value.__module__ == module and OURS.find(_target(value)):
            yield value
            yield from _classes(value)


def _target(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _members(cls: type) -> set[str]:
    return {name for node in OURS.find(_target(cls)) for name, _ in bindings(node)}


def _member(entry: Entry) -> str:
    """Empty for a name that is not inside a class."""
    return entry.target.partition(":")[2].partition(".")[2].rpartition(".")[2]


def _overridden(module: ModuleType, vllm: SourceTree) -> Iterator[str]:
    """Mixins count too, in the classes that combine them with one of vLLM's."""
    for cls in _classes(module):
        for ours in (base for base in cls.__mro__ if base.__module__.startswith(PREFIX)):
            for member in _members(ours):
                yield from _definitions(cls.__mro__, member, vllm)


def _definitions(mro: tuple[type, ...], member: str, vllm: SourceTree) -> list[str]:
    """The member in each of vLLM's classes up to the last that has it: those between must not gain it."""
    targets = [f"{_target(base)}.{member}" for base in mro if _is_vllms(base.__module__)]
    while targets and not vllm.find(targets[-1]):
        targets.pop()
    return targets
