"""What each incumbent leaves on disk for a URI, and where we differ on purpose."""

from typing import NamedTuple

from tests.differential.world import DEEP, GZIPPED, MEMBERS, MODEL, TAR, TEXT, ZIP, Tree, under

FAILS = None


class Case(NamedTuple):
    store: str
    path: str
    theirs: Tree | None
    # The first cell of the row in docs/migrating.md, and what we leave instead.
    row: str = ""
    ours: Tree | None = None
    env: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        return f"{self.store}:{self.path}" + "".join(f"+{name}" for name, _ in self.env)


ONE = {"weights.bin": MODEL["weights.bin"]}
A = {"a": b"1"}
WITH_EMPTY = A | {"empty": b""}
NO_DOTFILES = {path: content for path, content in MODEL.items() if path != ".hidden"}
FILTERS = (("STORAGE_ALLOW_PATTERNS", '["*.txt"]'), ("STORAGE_IGNORE_PATTERNS", "a b*"))
NOTES = {"sub/notes.txt": b"notes"}
BUCKETS = ("s3", "gs", "blob")

KSERVE = [
    *(Case(store, "tree", MODEL) for store in BUCKETS),
    *(Case(store, "tree/weights.bin", ONE) for store in (*BUCKETS, "http")),
    *(Case(store, "zipped", MEMBERS) for store in (*BUCKETS, "files", "local")),
    *(Case(store, "tree/", NOTES, env=FILTERS) for store in BUCKETS),
    *(Case(store, "typo", FAILS) for store in BUCKETS),
    *(Case(store, "encoded", {"a.txt": TEXT}) for store in ("gs", "blob")),
    Case("s3", "encoded", {"a.txt": GZIPPED}),
    Case("s3", "tree?rollout=2", MODEL),
    Case("s3-root", "", MODEL),
    Case("blob-root", "", MODEL),
    Case("gs", "both", A),
    Case("blob", "hns", {"sub/a": b"1"}),
    Case("files", "tree", under("tree", MODEL)),
    Case("http", "typed/model.tar.gz", MEMBERS),
    *(Case(store, "with-empty", A, "Empty file", WITH_EMPTY) for store in ("s3", "blob")),
    *(Case(store, "twin", A | {"-v2/b": b"2"}, "Sibling prefix", A) for store in ("s3", "blob")),
    Case("s3", "tree/weights", {".bin": ONE["weights.bin"]}, "Part of a name", FAILS),
    Case("gs-root", "", FAILS, "Root of a `gs://` bucket", MODEL),
    Case("files", "tree/weights.bin", FAILS, "One file on Azure Files", ONE),
    Case("files", "deep", under("deep", A), "Deep directory on Azure Files", under("deep", DEEP)),
    Case("http", "packed/model.tar.gz", FAILS, "Archive with another Content-Type", MEMBERS),
    Case(
        "http", "packed/model.bin.gz", {"model.bin.gz.tar": TEXT}, "Gzip file over HTTP", {"model.bin": TEXT}
    ),
    Case("local", "tree", NO_DOTFILES, "Local dotfile", MODEL),
]

KFSERVING = [
    *(Case(store, "tree", MODEL) for store in BUCKETS),
    *(Case(store, "with-empty", WITH_EMPTY) for store in BUCKETS),
    *(Case(store, "zipped", {"model.zip": ZIP}) for store in (*BUCKETS, "local")),
    *(Case(store, "typo", FAILS) for store in ("gs", "blob")),
    *(Case(store, "tree/weights.bin", ONE) for store in ("blob", "http")),
    Case("s3", "tree/weights.bin", under("tree", ONE)),
    Case("s3-root", "", MODEL),
    Case("gs", "encoded", {"a.txt": TEXT}),
    Case("http", "typed/model.tar.gz", MEMBERS),
    *(Case(store, "twin", A | {"-v2/b": b"2"}, "Sibling prefix", A) for store in ("s3", "blob")),
    Case("s3", "typo", {}, "Nothing matches", FAILS),
    Case("gs", "tree/weights.bin", FAILS, "One `gs://` object", ONE),
    Case("gs-root", "", FAILS, "Root of a `gs://` bucket", MODEL),
    Case("blob", "hns", FAILS, "Directory of a hierarchical namespace", {"sub/a": b"1"}),
    Case("blob", "encoded", {"a.txt": TEXT}),
    Case("http", "packed/model.tar.gz", FAILS, "Archive with another Content-Type", MEMBERS),
    Case(
        "http", "packed/model.bin.gz", {"model.bin.gz.tar": TEXT}, "Gzip file over HTTP", {"model.bin": TEXT}
    ),
    Case("local", "tree", NO_DOTFILES, "Local dotfile", MODEL),
]

RCLONE = [
    *(Case(store, "tree", MODEL) for store in (*BUCKETS, "web", "local")),
    *(Case(store, "tree/weights.bin", ONE) for store in (*BUCKETS, "web")),
    *(Case(store, "with-empty", WITH_EMPTY) for store in ("s3", "web")),
    *(Case(store, "packed/model.tar.gz", {"model.tar.gz": TAR}) for store in (*BUCKETS, "web", "local")),
    *(Case(store, "encoded", {"a.txt": GZIPPED}) for store in ("s3", "gs")),
    Case("gs", "encoded", {"a.txt": TEXT}, env=(("RCLONE_GCS_DECOMPRESS", "true"),)),
    Case("web", "packed/model.bin.gz", {"model.bin.gz": GZIPPED}),
    Case("s3", "twin", A),
    Case("s3-root", "", MODEL),
    Case("gs", "both", {"both": b"object"}),
    Case("blob", "hns", {"sub/a": b"1"}),
    Case("s3", "typo", {}, "Nothing matches", FAILS),
    Case("blob", "encoded", FAILS, "Gzip-encoded Azure blob", {"a.txt": GZIPPED}),
    Case("s3", "tree", ONE, "Filter flags", FAILS, env=(("RCLONE_INCLUDE", "*.bin"),)),
]
