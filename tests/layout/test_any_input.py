"""Properties of `examine` on trees that nobody would write down, in process so that there can be many."""

import cProfile
import os
import random
import tracemalloc
import zlib

import pytest

from initializer.core.paths import parents
from initializer.core.settings import Settings
from initializer.layout.view import Tree
from initializer.servers import registry
from initializer.servers.check import examine
from tests.layout import samples as s
from tests.layout.examining import in_memory
from tests.layout.test_arranging import ARRANGED, REFUSED
from tests.layout.triton.test_command import CONFIG, ENSEMBLE, RESNET
from tests.support.samples import MIB

# protobuf decodes a damaged string with Python's own escape codec, which warns.
pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")

TREES = [
    *(files for _, files, _ in (*ARRANGED, *REFUSED)),
    *({"q4.gguf": s.GGUF}, s.TRANSFORMER | {"tokenizer.json": b"{}"}),
    *(RESNET, {"config.pbtxt": CONFIG}, {"config.pbtxt": ENSEMBLE % 1}, {"net.onnx": s.ONNX}),
    {"config.pbtxt": CONFIG + b"version_policy { specific { versions: [1] } }", "1/model.py": b""},
    {"model.safetensors.index.json": s.shard_index("a.safetensors"), "model.pkl": zlib.compress(s.PICKLE)},
]
SKLEARN_SETTINGS = b'{"implementation": "mlserver_sklearn.SKLearnModel"}'
ROUNDS = int(os.environ.get("LAYOUT_ROUNDS", "150"))


def damaged(rng, content):
    at = rng.randrange(len(content) + 1)
    insert = rng.choice([rng.randbytes(2), b"[", b"{", b"}", b'"', b":", b"\n", b"0", b"null", b"\\", b"/"])
    return rng.choice([content[:at], content[:at] + insert + content[at + rng.randrange(4) :]])


def random_files(rng):
    files = {}
    for _ in range(rng.choice([1, 1, 2, 3])):
        prefix = rng.choice(["", "", "", "1/", "m/", "resnet/", "m/1/", "a/b/2/", "model.onnx/", "config/"])
        for path, content in rng.choice(TREES).items():
            files[prefix + path] = damaged(rng, content) if rng.random() < 0.2 else content
    directories = {parent for path in files for parent in parents(path)}
    return {path: content for path, content in files.items() if path not in directories}


@pytest.mark.parametrize("server", [None, *registry.NAMES])
def test_any_tree_gets_an_answer_that_loses_no_file_and_is_final(server):
    rng, accepted = random.Random(server or ""), 0
    for _ in range(ROUNDS):
        files = random_files(rng)
        policy = rng.choice([None, "all", "1"]) if server == "triton" else None
        settings = Settings(server=server, version_policy=policy, runtime="scikit-learn==1.0,joblib==1.1")
        plan = examine(in_memory(files), settings)
        if any(finding.severity == "error" for finding in plan.layout.findings):
            continue
        accepted += 1
        after = {plan.moves.get(path, path): files[path] for path in files if path not in plan.drops}
        assert len(after) == len(files) - len(plan.drops), files
        edits = {change.path for change in plan.layout.changes if change.action == "edit"}
        assert after.keys() & plan.writes.keys() == edits, files
        after |= plan.writes
        assert not any(parent in after for path in after for parent in parents(path)), files
        again = examine(in_memory(after), settings)
        assert (again.moves, again.drops, again.writes) == ({}, (), {}), files
        assert server or not plan.layout.changes
    assert accepted


@pytest.mark.parametrize("server", [None, *registry.NAMES])
def test_bytes_that_cannot_be_read_are_no_fault(server):
    def refuse(path):
        raise OSError("not during a plan")

    # That a file is empty shows in the listing.
    for files in (files for files in TREES if all(files.values())):
        tree = Tree({path: len(content) for path, content in files.items()}, refuse)
        codes = {finding.code for finding in examine(tree, Settings(server=server)).layout.findings}
        assert codes.isdisjoint({"wrong-format", "invalid-config", "truncated", "invalid-class-file"})


def test_a_tree_of_many_files_opens_few():
    opened = []
    files = {f"part{number % 100}/{number}.bin": b"data" for number in range(20_000)}
    layout = examine(in_memory(files, opened), Settings()).layout
    assert len(opened) < 1100
    assert [finding.code for finding in layout.findings] == ["partly-checked", "unknown-format"]


def test_a_file_that_inflates_without_end_is_read_in_bounded_memory():
    packer = zlib.compressobj(1)
    content = packer.compress(s.PICKLE) + b"".join(packer.compress(bytes(MIB)) for _ in range(200))
    tracemalloc.start()
    try:
        layout = examine(in_memory({"model.joblib": content}), Settings(runtime="joblib==1.1")).layout
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()
    assert layout.serialisers[0].compression == "zlib"


@pytest.mark.parametrize(
    ("server", "model"),
    [
        ("mlserver", {"model-settings.json": SKLEARN_SETTINGS, "a.pkl": s.PICKLE}),
        ("mlserver", {"model-settings.json": SKLEARN_SETTINGS, "a.json": b"{}"}),
        ("xgbserver", {"a.bst": s.XGBOOST_BINARY, "metrics.json": b"{}"}),
        (None, s.ADAPTER),
    ],
)
def test_the_work_grows_in_step_with_the_number_of_models(server, model):
    def calls(count):
        files = {f"m{number}/{path}": content for number in range(count) for path, content in model.items()}
        with cProfile.Profile() as profile:
            examine(in_memory(files), Settings(server=server))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400) < 5 * calls(100)
