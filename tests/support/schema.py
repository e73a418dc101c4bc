"""Reads the lists of stored fields in the Lua's SCHEMA.md, and checks records against them."""

import re
from functools import cache

from paceq.store.connection.scripts import FOLDER


@cache
def schema():
    """For each kind of record, such as `bucket` or `bucket.learned`, the Lua files that set each of its fields."""
    kinds = {}
    for line in (FOLDER / "SCHEMA.md").read_text().splitlines():
        if line.startswith("##"):
            fields = {}
            kinds |= dict.fromkeys(re.findall("`(.+?)`", line), fields)
        elif line.startswith("| `"):
            names, _meaning, _if_absent, set_by = line.strip("|").split("|")
            fields |= dict.fromkeys(re.findall("`(.+?)`", names), set_by.strip().split(", "))
    return kinds


def check_fields(kind, record):
    """Fail if the record, or one inside it, has a field that is not listed."""
    for field, value in record.items():
        assert field in schema()[kind], f"a stored {kind} has the field {field!r}; list it in SCHEMA.md"
        if f"{kind}.{field}" in schema():
            check_fields(f"{kind}.{field}", value)
        elif f"{kind}.{field}.*" in schema():
            for each in value.values():
                check_fields(f"{kind}.{field}.*", each)
