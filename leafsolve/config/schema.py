"""JSON Schema for option classes."""

import json
import re
from typing import Any

from pydantic.json_schema import models_json_schema

from leafsolve.config.options import Options
from leafsolve.config.registry import Registered


def build_json_schema(root: type[Options]) -> dict[str, Any]:
    """Return the schema of `root`. It validates the options of registered types, and allows any other type name."""
    families = Registered.__subclasses__()
    classes = [root, *families, *(cls for family in families for cls in family.get_registry().values())]
    references_by_mode, schema = models_json_schema([(cls, "validation") for cls in classes])
    references = {cls: reference for (cls, _), reference in references_by_mode.items()}
    definition_names = {cls: reference["$ref"].rpartition("/")[2] for cls, reference in references.items()}
    definitions = schema["$defs"]

    for family in families:
        registry = family.get_registry()
        cases = []
        for type_name, cls in registry.items():
            definitions[definition_names[cls]]["properties"]["type"] = {}
            condition = {"type": "object", "properties": {"type": {"pattern": _build_type_pattern(type_name)}}}
            cases.append({"if": condition, "then": references[cls]})
        definitions[definition_names[family]] = {
            "type": ["object", "string"],
            "properties": {"type": {"type": "string", "examples": [cls.__name__ for cls in registry.values()]}},
            "required": ["type"],
            "allOf": cases,
        }
    root_definition = definitions[definition_names[root]]
    used_definitions = _select_reachable_definitions(root_definition, definitions)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root_definition, "$defs": used_definitions}


def _select_reachable_definitions(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Return the `definitions` that `schema` refers to, directly or indirectly."""
    reachable_names: set[str] = set()
    pending_schemas = [schema]
    while pending_schemas:
        names = set(re.findall(r'"#/\$defs/([^"]+)"', json.dumps(pending_schemas.pop(), ensure_ascii=False)))
        pending_schemas += [definitions[name] for name in names - reachable_names]
        reachable_names |= names
    return {name: definition for name, definition in definitions.items() if name in reachable_names}


def _build_type_pattern(type_name: str) -> str:
    """Return a regular expression that matches the normalized `type_name`, ignoring case and underscores."""
    return "_*".join(["^", *(f"[{letter.upper()}{letter}]" for letter in type_name), "$"])
