"""Sources list and read a model's files in each kind of store, and some can write there too.

`registry` chooses one for a URI.
"""

import contextlib
from dataclasses import replace

from initializer.core.urls import Url
from initializer.sources.base import Context
from initializer.sources.registry import is_model_name, open_source, url_beside

__all__ = ["is_model_name", "open_source", "url_beside", "write_file"]


def write_file(url: Url, data: bytes, context: Context) -> None:
    """Write a JSON document at `url`, in place of any that is there. It appears whole or not at all."""
    with contextlib.closing(open_source(url, replace(context, writes=True))) as source:
        store = source.store()
        context.retry(lambda: store.write("", data))
