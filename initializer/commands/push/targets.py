"""The table of targets. A new kind is one module and one row here."""

import contextlib
import importlib
from collections.abc import Iterator

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import parse_user_url
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.pipeline.setup import scratch_path
from initializer.sources.base import Context
from initializer.sources.registry import standard_form
from initializer.sources.target import PushTarget

# By scheme, the module whose `create(url, context)` returns the target.
_TARGETS = {"oci": "initializer.sources.oci.target"}
# Any other URI names a prefix in a store, if its source can write.
_PREFIX = "initializer.commands.push.prefix"


@contextlib.contextmanager
def open_target(uri: str, settings: Settings, env: Environment, *, writes: bool) -> Iterator[PushTarget]:
    url, retry = standard_form(parse_user_url(uri), env), Retry(settings)
    if not url.reveal() or "\0" in uri:
        raise BadConfig("the target is empty, or holds a NUL", "give a URI such as s3://bucket/model.")
    context = Context(env, settings, retry, scratch_path(env), writes=writes)
    try:
        yield importlib.import_module(_TARGETS.get(url.scheme, _PREFIX)).create(url, context)
    finally:
        retry.cancel()
