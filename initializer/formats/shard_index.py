"""The JSON index of a sharded checkpoint, whose weight_map gives each tensor's file."""

import json
import re
from collections.abc import Collection, Iterator

from initializer.formats import json_text
from initializer.formats.kinds import kind_by_name
from initializer.formats.reading import Reader, Reference, Unchecked, damaged

_STRING_VALUE = re.compile(rb'"\s*:\s*("[^"\\]{0,500}+(?:\\.[^"\\]{0,500}+){0,50}+")')
_MAX_SHARDS = 50_000


def read(reader: Reader) -> Iterator[Reference]:
    index = json_text.value_of(reader)
    if reader.size > json_text.MAX_PARSED:
        names = _search(reader)
    elif isinstance(index, dict) and isinstance(weight_map := index.get("weight_map"), dict):
        names = {name for name in weight_map.values() if isinstance(name, str)}
    else:
        raise damaged("it has no weight_map")
    for name in sorted(names):
        kind = "pytorch" if name.endswith(".bin") else kind_by_name(name)
        yield Reference(name, kind, code_if_missing="missing-shard")


def _search(reader: Reader) -> Collection[str]:
    """The values in the weight_map of an index that is too long to parse."""
    quoted: set[bytes] = set()
    started = False
    reader.seek(0)
    for window in reader.windows(reader.size):
        _, marker, text = window.partition(b'"weight_map"')
        if started := started or bool(marker):
            text, ended, _ = (text if marker else window).partition(b"}")
            quoted.update(_STRING_VALUE.findall(text))
            if len(quoted) > _MAX_SHARDS:
                raise Unchecked("it names too many files")
            if ended:
                break
    if not started:
        raise damaged("it has no weight_map")
    try:
        return {json.loads(name) for name in quoted}
    except ValueError:
        raise damaged("a shard's name is not valid JSON") from None
