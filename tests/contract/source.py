"""The vLLM names in the plugin's source. It is parsed, since a new vLLM may break importing it."""

import ast
from functools import cache
from pathlib import Path

PLUGIN = Path(__file__).parents[2] / "src/vllm_piton/plugin"


@cache
def _trees():
    return [ast.parse(file.read_text()) for file in sorted(PLUGIN.rglob("*.py"))]


def _path_of(node, imported):
    match node:
        case ast.Name(id=name):
            return imported.get(name)
        case ast.Call(func=ast.Name(id="import_module"), args=[ast.Constant(value=name)]):
            return name
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Subscript(
                value=ast.Call(func=ast.Name(id="vars"), args=[owner]),
                slice=ast.Constant(value=name),
            )
        ) if path := _path_of(owner, imported):
            return f"{path}.{name}"
    return None


def paths():
    """Return the dotted paths into vLLM that the plugin imports, or reaches from an import."""
    names = set()
    for tree in _trees():
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
        imported = {
            x.asname or x.name: f"{line.module}.{x.name}" for line in imports for x in line.names
        }
        names |= {*imported.values(), *(_path_of(node, imported) for node in ast.walk(tree))}
    return {path for path in names if path and path.startswith("vllm.")}


@cache
def words():
    """Return each attribute, method, keyword and string in the plugin: any may name a member."""
    names = set()
    for node in (node for tree in _trees() for node in ast.walk(tree)):
        match node:
            case (
                ast.Attribute(attr=word)
                | ast.FunctionDef(name=word)
                | ast.keyword(arg=word)
                | ast.Constant(value=str(word))
            ):
                names.add(word)
            case ast.ClassDef(body=body):
                assigned = (x for line in body for x in getattr(line, "targets", ()))
                names |= {x.id for x in assigned if isinstance(x, ast.Name)}
    return names
