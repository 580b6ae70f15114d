"""Rewrites any JSON Schema in a small subset that grammars can enforce, and lists what is lost.

A simple schema is `False`, `{}` for any value, or one of:

- `{"enum": [...]}`;
- a scalar: one `type`, with its bounds, `format`, and patterns under `allOf`;
- `{"$ref": "#/$defs/N"}`, to an object, an array or an `anyOf` whose parts are simple too.

An object lists each of its `required` keys in `properties`, and always has `additionalProperties`.
"""
