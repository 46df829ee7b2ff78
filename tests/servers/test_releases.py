"""Holds the --runtime rules against what real releases of scikit-learn, joblib, NumPy and Python do."""

import json

import pytest

from initializer.core.settings import Settings
from initializer.layout.runtime import RENAMED_MODULES
from initializer.layout.view import Tree
from initializer.policy.pickles import refuse_pickles
from initializer.servers.check import examine
from tests.servers.environments import KSERVE_0_8, KSERVE_0_8_WITH_NEWER_JOBLIB, RELEASES
from tests.servers.serving import PROGRAMS
from tests.support import tools
from tests.support.command import Exit, manifest, published, run

pytestmark = pytest.mark.servers

# A file that fails in one of these ways must be refused, and not merely warned about.
FORESEEN = ("KeyError", "unsupported pickle protocol", "node array", "No module named 'numpy._core")


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folders = {release: tmp_path_factory.mktemp("dumps") for release in RELEASES}
    for release, folder in folders.items():
        tools.call(release.interpreter(), PROGRAMS / "dump_models.py", folder)
    return folders


def load(release, paths):
    env = {"OPENBLAS_NUM_THREADS": "1"}
    return json.loads(tools.call(release.interpreter(), PROGRAMS / "load_models.py", *paths, env=env))


def layout_of(path, runtime):
    # In process: there are over a thousand pairs.
    tree = Tree({"model.joblib": path.stat().st_size}, lambda _: path.open("rb"))
    return examine(tree, Settings(runtime=runtime)).layout


@pytest.mark.parametrize("reader", RELEASES, ids=lambda release: release.runtime)
def test_an_error_means_that_it_fails_and_silence_that_it_predicts(dumps, reader):
    paths = {path: writer for writer, folder in dumps.items() for path in folder.iterdir()}
    failures = load(reader, paths)
    for path, writer in paths.items():
        failure, layout = failures[str(path)], layout_of(path, reader.runtime)
        severities = {finding.severity for finding in layout.findings}
        case = f"{path.name} from {writer.runtime}: {failure}; {layout.findings}"
        assert layout.serialisers[0].scikit_learn == writer.sklearn, case
        if not failure:
            assert "error" not in severities, case
        elif any(text in failure for text in FORESEEN) and "bundled" not in path.name:
            assert "error" in severities, case
        else:
            assert severities & {"error", "warning"}, case


@pytest.mark.parametrize(("release", "old", "new"), [(1, True, False), (2, True, True), (4, False, True)])
def test_the_renamed_modules(release, old, new):
    program = "import sys, importlib.util as u; print({bool(u.find_spec(name)) for name in sys.argv[1:]})"
    for names, present in ((RENAMED_MODULES, old), (RENAMED_MODULES.values(), new)):
        assert tools.call(RELEASES[release].interpreter(), "-c", program, *names).strip() == str({present})


@pytest.mark.parametrize("writer", RELEASES[2:], ids=lambda release: release.runtime)
def test_the_gate_knows_what_each_release_since_0_22_writes(dumps, writer):
    sizes = {path.name: path.stat().st_size for path in dumps[writer].iterdir()}
    assert len(sizes) > 3
    refuse_pickles(sizes, lambda name: dumps[writer].joinpath(name).open("rb"), "known")


def test_a_newer_joblib_than_the_servers(bucket, tmp_path, dest, dumps):
    bucket.put({"iris/model.joblib": (dumps[KSERVE_0_8_WITH_NEWER_JOBLIB] / "svc.joblib").read_bytes()})
    uri, env = bucket.uri("iris"), bucket.env()

    run(uri, dest, env=env).ok("scikit-learn 1.0.1, joblib >=1.2")
    assert manifest(dest)["files"][0]["verified_by"] in ("crc32", "md5")
    assert list(load(KSERVE_0_8, [dest / "model.joblib"]).values()) == ["KeyError: 0"]

    refused = run(uri, tmp_path / "refused", "--runtime", KSERVE_0_8.runtime, env=env)
    refused.fails(Exit.BAD_LAYOUT, "joblib 1.2 or later", "joblib 1.1.0")
    assert published(tmp_path / "refused") == {}

    run(uri, tmp_path / "fits", "--runtime", KSERVE_0_8_WITH_NEWER_JOBLIB.runtime, env=env).ok()
    assert list(load(KSERVE_0_8_WITH_NEWER_JOBLIB, [tmp_path / "fits/model.joblib"]).values()) == [None]
