"""Finds where `src/` uses another package's private names, or changes one of its instances."""

import ast
import inspect
import re
from collections import namedtuple
from functools import cache
from importlib import import_module
from pathlib import Path

from tests.contract.signatures import members_of

SOURCE = Path(__file__).parents[2] / "src/vllm_piton"
_THIRD_PARTY = "vllm", "torch", "transformers"
# Documented, despite the underscore, or Piton's own.
_NOT_PRIVATE = {*dir(namedtuple("Any", ())), "_exit", "_native"}
# These modules import packages that need not be installed. They are parsed and not imported, also
# because openYuanrong's glog library crashes a process that loads Mooncake's afterwards.
_OPTIONAL = re.compile(r"mindspore|ascend|mooncake|datasystem")


def _is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in _NOT_PRIVATE


def _is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def _spelled_member(node):
    """Return the object and name in `vars(obj)["name"]` or `getattr(obj, "name")`, or None."""
    match node:
        case (
            ast.Subscript(
                value=ast.Call(func=ast.Name(id="vars"), args=[owner]),
                slice=ast.Constant(str(name)),
            )
            | ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr" | "delattr"),
                args=[owner, ast.Constant(str(name)), *_],
            )
        ):
            return owner, name
    return None


def names_on_other_objects(tree):
    """Return the private names that a module imports, or uses on any object but `self`."""
    imported, used, defined = set(), set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                imported.update(part for alias in aliases for part in alias.name.split("."))
            case ast.ImportFrom(module=str(path), names=aliases) if "vllm_piton" not in path:
                imported.update(path.split("."), (alias.name for alias in aliases))
            case ast.Attribute(value=owner, attr=name):
                (defined if _is_self(owner) else used).add(name)
            case ast.FunctionDef(name=name):
                defined.add(name)
            case _ if (member := _spelled_member(node)) and not _is_self(member[0]):
                used.add(member[1])
    # A name that the module defines is Piton's, unless `inherited_names` finds it in a base.
    return set(filter(_is_private, imported | (used - defined)))


def inherited_names(tree, module):
    """Return the private members of third-party bases that a module's classes use or override."""
    names = set()
    for definition in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        if inspect.isclass(cls := getattr(module, definition.name)):
            fields = (vars(node) for node in ast.walk(definition))
            mentioned = {field.get("attr") or field.get("name") for field in fields}
            names |= mentioned & members_of(cls, _THIRD_PARTY)
    return set(filter(_is_private, names))


def changes_instances(tree):
    """Return whether a module sets an attribute of another object by name, or hooks a module."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(
                    value=ast.Call(func=ast.Name(id="vars"), args=[owner]), ctx=ast.Store()
                )
                | ast.Call(func=ast.Name(id="setattr"), args=[owner, *_])
            ) if not _is_self(owner):
                return True
            case ast.Attribute(attr="register_forward_hook" | "register_forward_pre_hook"):
                return True
    return False


@cache
def _trees():
    files = sorted(SOURCE.rglob("*.py"))
    return {str(file.relative_to(SOURCE)): ast.parse(file.read_text()) for file in files}


@cache
def files_by_private_name():
    """Return each private name of another package that `src/` uses, with the files that do."""
    files = {}
    for path, tree in _trees().items():
        names = names_on_other_objects(tree)
        if not _OPTIONAL.search(path):
            module_name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            names |= inherited_names(tree, import_module(f"vllm_piton.{module_name}"))
        for name in names:
            files.setdefault(name, []).append(path)
    return files


def plugin_files_that_change_instances():
    """Return the files of `plugin/` for which `changes_instances` is true."""
    trees = _trees().items()
    return [path for path, tree in trees if path.startswith("plugin/") and changes_instances(tree)]
