"""One fetched commit of one repository, which may be the URI's own or a submodule."""

import contextlib
from dataclasses import dataclass

from initializer.sources.base import Context
from initializer.sources.git.lfs import LfsStore
from initializer.sources.git.objects import Objects
from initializer.sources.git.pack import PackReader
from initializer.sources.git.remote import GitRemote
from initializer.sources.git.tree import Checkout

# Smaller blobs come with the listing. A request of its own is worth it for each larger one: it
# runs beside others, and is not made at all for a file that is filtered out or already on disk.
_BLOB_LIMIT = 2**20


@dataclass
class Repository:
    remote: GitRemote
    checkout: Checkout
    lfs: LfsStore

    @classmethod
    def fetch(cls, context: Context, remote: GitRemote, tip: str) -> "Repository":
        """Makes one attempt. `tip` is the id of a commit or of a tag."""
        with contextlib.ExitStack() as on_failure:
            objects = on_failure.enter_context(contextlib.closing(Objects(context, len(tip) // 2)))
            with contextlib.closing(remote.pack(tip, _BLOB_LIMIT)) as pieces:
                objects.load(PackReader(pieces, len(tip) // 2))
            checkout = Checkout(objects, context.settings, bytes.fromhex(tip))
            on_failure.pop_all()
        return cls(remote, checkout, LfsStore(remote, None, {}))

    def read(self, name: str, limit: int) -> bytes:
        """A small file at the top of the commit, or no bytes if there is none."""
        node = self.checkout.top().get(name)
        return node.content(limit) if node else b""

    def close(self) -> None:
        self.checkout.objects.close()
