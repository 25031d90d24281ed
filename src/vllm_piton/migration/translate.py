"""Rewrites another back end's settings and variables into Piton's, by the migration tables."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from vllm_piton.migration import vllm_ascend, vllm_cpu
from vllm_piton.migration.entry import ANY_KEYS, Entry, Outcome, no_effect

# vLLM's own flags of these names add them to `--additional-config`.
_VLLM_KEYS = "gdn_prefill_backend", "kda_prefill_backend", "kda_decode_backend"
SETTINGS = (
    *vllm_ascend.SETTINGS,
    *(no_effect(key, "Piton has its own SSM kernels") for key in _VLLM_KEYS),
)
VARIABLES = MappingProxyType({x.name: x for x in (*vllm_ascend.VARIABLES, *vllm_cpu.VARIABLES)})
# A variable with one of these prefixes that is in no table gets a note too.
VARIABLE_PREFIXES = "VLLM_ASCEND_", "VLLM_CPU_"
_BOOLEANS = MappingProxyType({"true": 1, "false": 0})
# difflib's ratio for "qvk" and "qkv" is 0.67, and for "enable_kv_nz" and "enable_dsa_cp" 0.64.
_MIN_SIMILARITY, _MIN_SHORT_SIMILARITY, _SHORT = 0.85, 0.66, 6


def suggestion(name: str, known: Collection[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" if one of `known` is close to `name`, and otherwise nothing."""
    cutoff = _MIN_SIMILARITY if len(name) > _SHORT else _MIN_SHORT_SIMILARITY
    # "threads" is close to "cpu_threads", if no other key ends in it.
    longer = [x for x in known if x.endswith(f"_{name}")]
    close = difflib.get_close_matches(name, list(known), 1, cutoff) or longer * (len(longer) == 1)
    return f" Did you mean {prefix + close[0]!r}?" if close else ""


def keys_under(prefix: str, table: Iterable[Entry]) -> set[str]:
    """Return the keys that `table` has in the object at `prefix`, which is empty or ends in "."."""
    paths = (f"{x.name}.{key}" for x in table for key in x.keys or [""])
    keys = {x.removeprefix(prefix).partition(".")[0] for x in paths if x.startswith(prefix)}
    return keys - {""}


@dataclass
class Translation:
    """Settings under Piton's names, and what the user must be told about the rest."""

    values: dict[str, Any] = field(default_factory=dict)
    # For a dotted key of `values`, the variable that it came from.
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def set_default(self, path: str, value: object) -> bool:
        """Set the dotted key `path` unless it has a value, and return whether it was set."""
        *parents, key = path.split(".")
        values = self.values
        for parent in parents:
            if not isinstance(values := values.setdefault(parent, {}), dict):
                return False
        is_new = key not in values
        values.setdefault(key, value)
        return is_new


def _converted(value: object, kind: type | None) -> object:
    """Convert the spellings of booleans and numbers. Anything else is left for validation."""
    if kind not in (bool, int):
        return value
    if isinstance(value, str):
        text = value.strip().lower()
        value = int(text) if text.isdecimal() and len(text) < 10 else _BOOLEANS.get(text, value)
    return kind(value) if isinstance(value, int) else value


def translate(values: Mapping[str, Any], table: Collection[Entry]) -> Translation:
    """Apply `table` to `values`. A key that it lacks is kept, for the schema to accept or not."""
    entries, result, renamed = {x.name: x for x in table}, Translation(), {}

    def kept(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        remaining: dict[str, Any] = {}
        for key, value in values.items():
            entry, is_object = entries.get(path := f"{prefix}{key}"), isinstance(value, Mapping)
            has_keys = entry and entry.keys not in ((), ANY_KEYS) and is_object
            if has_keys and (unknown := value.keys() - keys_under(f"{path}.", table)):
                remaining[key] = {name: value[name] for name in value if name in unknown}
            if entry and entry.outcome is Outcome.NO_EFFECT:
                result.notes.append(entry.note)
            elif entry and entry.outcome is Outcome.REFUSED:
                result.problems += [entry.refusal] * bool(_converted(value, bool))
            elif entry and entry.target not in (None, path):
                renamed[entry.target] = _converted(value, entry.kind)
            elif entry and entry.keys:
                continue
            elif is_object and not keys_under(f"{path}.", table):
                remaining[key] = dict(value)
            elif is_object:
                remaining |= {key: inner} if (inner := kept(value, f"{path}.")) else {}
            else:
                remaining[key] = _converted(value, entry and entry.kind)
        return remaining

    result.values = kept(values, "")
    for path, value in renamed.items():
        # The newer spelling wins, as in vllm-ascend.
        result.values.pop(path, None)
        result.set_default(path, value)
    return result


def translate_settings(additional_config: Mapping[str, Any]) -> Translation:
    """Translate `--additional-config` and the environment. A setting overrides its variable."""
    result = translate(additional_config, SETTINGS)
    values = result.values
    values.pop("enable_prefill_mc2", None)
    if _converted(values.pop("enable_weight_nz_layout", None), bool):
        result.set_default("weight_nz_mode", 2)
    if isinstance(rl := values.get("rl_config"), dict) and rl.get("enabled") is True:
        values["weight_nz_mode"] = 0
    _translate_environment(result)
    return result


def with_variable(key: str) -> str:
    """Return a setting's name for a message, with that of a variable that sets it, if one does."""
    for name, entry in VARIABLES.items():
        if (entry.target or "").partition(".")[0] == key and os.environ.get(name, "").strip():
            return f"{name} ({key})"
    return key


def _translate_environment(result: Translation) -> None:
    environment = {name: text for name, x in sorted(os.environ.items()) if (text := x.strip())}
    for name, text in environment.items():
        if not (entry := VARIABLES.get(name)):
            if name.startswith(VARIABLE_PREFIXES):
                result.notes.append(
                    f"{name!r} has no effect: Piton does not know it.{suggestion(name, VARIABLES)}"
                )
        elif entry.outcome is Outcome.NO_EFFECT:
            result.notes.append(entry.note)
        elif entry.target:
            value = _converted(text, entry.kind)
            is_invalid = isinstance(value, str) and entry.kind is not str
            if is_invalid and entry.target.partition(".")[0] not in result.values:
                result.problems.append(
                    f"{name} is {text!r}. Set it to a whole number, or unset it."
                )
            elif result.set_default(entry.target, value):
                result.variables[entry.target] = name
            elif result.values.get(entry.target) != value:
                result.notes.append(f"{name} has no effect: {entry.target} is set otherwise.")
    links = (environment.get(f"HCCL_INTRA_{link}_ENABLE") for link in ("PCIE", "ROCE"))
    if tuple(links) == ("1", "0") and result.set_default("enable_mc2_hierarchy_comm", True):
        result.variables["enable_mc2_hierarchy_comm"] = "HCCL_INTRA_PCIE_ENABLE"
