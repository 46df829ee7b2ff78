"""Uploads each version of a sharded model, one request at a time, by a clock of its own."""

import random
import time
from email.utils import formatdate

from tests.pipeline.dated import DAY, put_earlier, sharded_model
from tests.pipeline.released import current
from tests.support.minio import Bucket
from tests.support.model_server import BAD
from tests.support.proxy import Reply, Request


class Uploader:
    """Writes each version over the last."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        # The store's time. It passes only when the uploader says so, so no history depends on the machine.
        self._now = time.time() - 400 * DAY
        self._stored: dict[str, bytes] = {}
        # What is left of the upload in flight: a path with its content, or with None to delete it.
        self._steps: list[tuple[str, bytes | None]] = []
        self.versions: list[dict[str, bytes]] = []

    def begin(self, shards: int, *, is_bad: bool, order: int) -> None:
        self.finish()
        number = len(self.versions) + 1
        files = sharded_model(number, shards) | {"labels.txt": b"%d" % number + BAD * is_bad}
        self._plan(files, order)
        self._now += DAY

    def _plan(self, files: dict[str, bytes], order: int) -> None:
        self.versions.append(files)
        # `sync` skips the files that have not changed, and `cp` does not.
        self._steps = [(p, c) for p, c in files.items() if order % 2 or self._stored.get(p) != c]
        random.Random(order).shuffle(self._steps)
        self._steps += [(path, None) for path in sorted(self._stored.keys() - files.keys())]

    def advance(self, steps: int) -> None:
        for path, content in self._steps[:steps]:
            self._now += 1
            if content is None:
                self._bucket.delete(f"m/{path}")
                del self._stored[path]
            else:
                put_earlier(self._bucket, {path: content}, time.time() - self._now)
                self._stored[path] = content
        del self._steps[:steps]
        if not self._steps:
            self._now += 3600

    def finish(self) -> None:
        self.advance(len(self._steps))

    @property
    def is_in_flight(self) -> bool:
        return bool(self._steps)

    def set_date(self, _: Request, response: Reply) -> None:
        """For a proxy's Rewrite."""
        response.headers["date"] = formatdate(self._now, usegmt=True)


class Releaser(Uploader):
    """Writes each version as `push` does, and now and then rolls back to an earlier one instead."""

    def _plan(self, files: dict[str, bytes], order: int) -> None:
        if self.versions and order % 3 == 1:
            files = self.versions[order % len(self.versions)]
        self.versions.append(files)
        self._steps = [(p, c) for p, c in current(files).items() if self._stored.get(p) != c]
