"""Holds an answer that the proxy has made itself to the `response_format` of the request."""

import json
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from evaluate.replies import json_object


def fits(reply: str, response_format: dict[str, Any]) -> bool:
    """Tells whether a reply is JSON in that format.

    A schema that cannot be applied here is fitted by nothing, so that the student's own service decides.
    """
    content = json_object(reply)
    if content is None:
        return False
    schema = _schema_of(response_format)
    try:
        Draft202012Validator.check_schema(schema)
        # With a registry of its own, the library fetches no address that the schema names.
        return bool(Draft202012Validator(schema, registry=Registry()).is_valid(content))
    except (SchemaError, Unresolvable, RecursionError):
        return False


def with_wanted_keys(reply: str, response_format: dict[str, Any]) -> str:
    """Leaves out the fields that the schema lacks. An application may ask for fewer than the experience has."""
    content = json_object(reply)
    wanted = _schema_of(response_format).get("properties")
    if content is None or not isinstance(wanted, dict) or content.keys() <= wanted.keys():
        return reply
    return json.dumps({key: content[key] for key in wanted if key in content}, ensure_ascii=False)


def _schema_of(response_format: dict[str, Any]) -> dict[str, Any]:
    match response_format:
        case {"json_schema": {"schema": dict(schema)}}:
            return schema
    return {}
