"""A model that changes, kept in a bucket as a directory, as an archive and as releases."""

import gzip
import itertools
import math
import pickle
import shutil
from pathlib import Path

from tests.pipeline.released import hex_of
from tests.policy.signature.keys import Identity
from tests.policy.signature.signer import Signer
from tests.support.command import Exit, write_tree
from tests.support.minio import Bucket
from tests.support.proxy import ALWAYS, FaultProxy
from tests.support.samples import MIB, noise, tar_of
from tests.support.stand_ins import s3_error
from tests.support.warm import forked

MARKER = "_SUCCESS"
FORMS = {"directory": "m/", "archive": "packed/m.tar.gz", "release": "released"}
# What each path may hold. Triton loads the first two, and MLServer the third.
CONTENTS = {
    "config.pbtxt": lambda version: b'backend: "python"\nmax_batch_size: %d\n' % version,
    "1/model.py": lambda version: b"VERSION = %d\n" % version,
    "model.pkl": lambda version: pickle.dumps(version, protocol=4),
    "2/model.py": lambda version: b"VERSION = 2, %d\n" % version,
    # Large enough for an archive to be unpacked while it arrives.
    "1/weights": lambda version: noise(MIB + 1, version),
    "notes": lambda version: b"a file, %d" % version,
    "notes/deep/a.txt": lambda version: b"in a folder, %d" % version,
    # A signature leaves this out.
    ".git/HEAD": lambda version: b"%d" % version,
}
# A version for a path, or None to delete it.
Change = tuple[str, int | None]


class Source:
    def __init__(
        self, bucket: Bucket, directory: Path, signer: Signer, author: Identity, *, crc: bool
    ) -> None:
        self.bucket, self._directory, self._signer, self._author = bucket, directory, signer, author
        self._client = bucket.minio.client if crc else bucket.minio.plain_client
        self._files: dict[str, bytes] = {}
        # Grows with each upload.
        self.generation = 0
        # Each model that was made current, the latest last.
        self.releases: list[dict[str, bytes]] = []
        self.interruptions = 0
        self.change([(path, 0) for path in list(CONTENTS)[:5]], sign=True)

    def change(self, changes: list[Change], *, sign: bool) -> None:
        files = dict(self._files)
        for path, version in changes:
            files = {
                p: c
                for p, c in files.items()
                if not (f"{p}/".startswith(f"{path}/") or path.startswith(f"{p}/"))
            }
            files |= {} if version is None else {path: CONTENTS[path](version)}
        if not any(path[0] != "." and path != "model.sig" for path in files):
            return
        if sign:
            shutil.rmtree(self._directory, ignore_errors=True)
            unsigned = {path: content for path, content in files.items() if path != "model.sig"}
            files["model.sig"] = self._signer.with_key(
                write_tree(self._directory, unsigned), self._author
            ).read_bytes()
        self.bucket.delete(*(f"m/{path}" for path in self._files.keys() - files.keys()))
        for path, content in files.items() - self._files.items():
            self._put(f"m/{path}", content)
        self._put("packed/m.tar.gz", gzip.compress(tar_of(files), 0, mtime=0))
        self._files, self.generation = files, self.generation + 1

    def uri(self, form: str) -> str:
        return self.bucket.uri(FORMS[form])

    def push(self, writes: float = math.inf) -> None:
        """Release the model, unless it is current. The push is cut off from the store after `writes`."""
        if self.releases[-1:] == [self._files]:
            return
        shutil.rmtree(self._directory, ignore_errors=True)
        self._push(
            write_tree(self._directory, self._files), self._files, writes if self.releases else math.inf
        )

    def roll_back(self, choice: int) -> None:
        files = self.releases[choice % len(self.releases)]
        self._push(f"{self.uri('release')}/releases/{hex_of(files)}", files, math.inf)

    def _push(self, source: object, files: dict[str, bytes], writes: float) -> None:
        numbers = itertools.count()
        with FaultProxy(self.bucket.minio.url) as proxy:
            cut = proxy.add(
                s3_error(403, "AccessDenied"),
                lambda request: request.method == "PUT" and next(numbers) >= writes,
                times=ALWAYS,
            )
            # With no checks of the layout, as the pods have to meet models that their servers refuse.
            result = forked(
                "push", source, self.uri("release"), "--no-enforce", env=self.bucket.env(proxy.url)
            )
        if cut.hits:
            result.fails(Exit.DENIED)
            self.interruptions += 1
        else:
            result.ok()
            self.releases.append(files)
        self.generation += 1

    def mark(self, *, complete: bool) -> None:
        for key in (f"m/{MARKER}", f"packed/{MARKER}"):
            self._put(key, b"") if complete else self.bucket.delete(key)

    def _put(self, key: str, content: bytes) -> None:
        self._client.put_object(Bucket=self.bucket.name, Key=key, Body=content)
