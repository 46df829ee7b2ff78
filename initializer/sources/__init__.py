"""Sources list and read a model's files, in each kind of store. `registry` chooses one for a URI."""

from initializer.sources.registry import is_model_name, open_source, url_beside

__all__ = ["is_model_name", "open_source", "url_beside"]
