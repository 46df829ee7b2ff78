"""The JSON Schemas in docs/, from the types that read the formats. Run it to rewrite them."""

import json

from pydantic import TypeAdapter

from initializer import Manifest
from initializer.core.release import Pointer
from initializer.policy.lockfile import Lockfile
from tests.support.tools import ROOT

PUBLISHED = {
    Manifest: ROOT / "docs/manifest.schema.json",
    Lockfile: ROOT / "docs/lock.schema.json",
    Pointer: ROOT / "docs/release.schema.json",
}


def schema_of(kind):
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | TypeAdapter(kind).json_schema()


if __name__ == "__main__":
    for kind, path in PUBLISHED.items():
        path.write_text(json.dumps(schema_of(kind), indent=2) + "\n")
