"""What the plugin's source says. It is read and not imported, since a new vLLM may break that."""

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
    """The dotted names that lead into vLLM from an import."""
    found = set()
    for tree in _trees():
        imports = (each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom))
        imported = {
            x.asname or x.name: f"{own.module}.{x.name}" for own in imports for x in own.names
        }
        found |= {*imported.values(), *(_path_of(node, imported) for node in ast.walk(tree))}
    return {path for path in found if path and path.startswith("vllm.")}


@cache
def words():
    """All that may be the name of a member: what it reads, defines, passes or spells out."""
    found = set()
    for node in (node for tree in _trees() for node in ast.walk(tree)):
        match node:
            case (
                ast.Attribute(attr=word)
                | ast.FunctionDef(name=word)
                | ast.keyword(arg=word)
                | ast.Constant(value=str(word))
            ):
                found.add(word)
            case ast.ClassDef(body=body):
                assigned = (x for line in body for x in getattr(line, "targets", ()))
                found |= {each.id for each in assigned if isinstance(each, ast.Name)}
    return found
