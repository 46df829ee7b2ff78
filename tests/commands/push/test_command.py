"""What `push` releases and what it refuses, which is the same for every store."""

import json
import os
import resource

import pytest

from initializer.commands.push import push
from initializer.commands.releases import list_releases
from initializer.core import errors
from initializer.core.environment import Environment
from initializer.core.release import parse_pointer
from initializer.core.settings import Settings
from tests.commands.push.models import as_released, digest_of, lock_of, release_of, version
from tests.commands.push.places import POINTER
from tests.layout.formats.models import SAMPLES
from tests.pipeline.test_decryption import PLAIN, Enclave, encrypt
from tests.policy.signature.keys import make_identity
from tests.support.command import Exit, manifest, run, tree, write_tree
from tests.support.samples import tar_of
from tests.support.tunnel import Tunnel

HEX = "0123456789abcdef" * 4
JOBLIB = (SAMPLES / "model.joblib").read_bytes()


def push_here(source, target, **options):
    """Push in this process, which is quicker where no output is looked at."""
    return push(str(source), str(target), Settings(**options), Environment({}))


def released(directory):
    """The current release's files."""
    return tree(directory.path / "releases" / json.loads(directory.objects()[POINTER])["release"])


def test_a_release_is_checked_for_its_server_and_each_pod_arranges_it(directory, export, dest):
    files = {"digits.joblib": JOBLIB}

    uri = run("push", export(files), directory.path, "--server", "mlserver").ok().stdout

    assert uri == f"{directory.uri}/{release_of(files)}\n"
    assert released(directory) == files
    assert "model.joblib" in directory.fetch(dest, server="mlserver", expect_digest=digest_of(files))
    assert manifest(dest)["digest"] != manifest(dest)["sources"][0]["source_digest"] == digest_of(files)
    header, row = run("releases", directory.path).ok().stdout.splitlines()
    assert header.split() == ["DATE", "SOURCE", "DIGEST", "SIZE", "URI"]
    assert (row[0], row.split()[2], row.split()[-1]) == ("*", digest_of(files)[:19], uri.strip())


@pytest.mark.parametrize(
    ("files", "options", "error"),
    [
        ({"model.joblib": JOBLIB[:-100]}, {"server": "mlserver"}, errors.BadLayout),
        ({"model.joblib": JOBLIB}, {"pickles": "none"}, errors.UnsafeContent),
        ({"model.joblib": JOBLIB}, {"expect_digest": f"sha256:{HEX}"}, errors.Mismatch),
        ({"model.joblib.jwe": b"x"}, {}, errors.BadConfig),
        ({"m.tar": tar_of({POINTER: b"{}", "a": b"1"})}, {}, errors.UnsafeContent),
        ({}, {}, errors.NotFound),
    ],
)
def test_a_model_that_fails_a_check_is_not_released(directory, export, files, options, error):
    with pytest.raises(error):
        push_here(export(files), directory.path, **options)

    assert not directory.volume.exists()


def test_a_rollback_makes_the_checks_too(directory, export):
    pickled = push_here(export({"model.joblib": JOBLIB}), directory.path)
    push_here(export(version(1)), directory.path)

    with pytest.raises(errors.UnsafeContent):
        push_here(pickled.uri, directory.path, pickles="none")
    with pytest.raises(errors.BadLayout):
        push_here(pickled.uri, directory.path, server="tensorflow-serving")

    assert released(directory) == version(1)


def test_a_release_holds_the_unpacked_filtered_files_and_no_links(directory, export, tmp_path):
    push_here(export({"model.tar.gz": tar_of(version(1), "gz")}), directory.path)
    assert released(directory) == version(1)

    source = export(version(2) | {"train.log": b"...", ".model-manifest": b"{}"})
    (source / "weights.bin").rename(tmp_path / "blob")
    (source / "weights.bin").symlink_to(tmp_path / "blob")
    push_here(source, directory.path, ignore_patterns=("*.log",))

    assert released(directory) == version(2)
    assert not (directory.path / release_of(version(2)) / "weights.bin").is_symlink()


def test_an_empty_directory_and_an_executable_file_reach_the_pod(directory, export, dest):
    maps = 'input_map { key: "I" value: "I" } output_map { key: "O" value: "O" }'
    steps = f'ensemble_scheduling {{ step {{ model_name: "echo" model_version: -1 {maps} }} }}'
    tensors = 'input { name: "I" data_type: TYPE_FP32 dims: 1 } '
    tensors += 'output { name: "O" data_type: TYPE_FP32 dims: 1 }'
    files = {
        "all/config.pbtxt": f'platform: "ensemble" {tensors} {steps}'.encode(),
        "echo/config.pbtxt": f'backend: "python" {tensors}'.encode(),
        "echo/1/model.py": b"class TritonPythonModel:\n    def execute(self, requests): ...\n",
    }
    source = export(files)
    (source / "echo/1/model.py").chmod(0o755)
    first = push_here(source, directory.path, allow_broken=True)
    (source / "all/1").mkdir()

    assert push_here(source, directory.path) == first

    directory.fetch(dest, server="triton")
    assert (dest / "all/1").is_dir()
    assert os.access(dest / "echo/1/model.py", os.X_OK)


def test_an_encrypted_model_is_checked_in_plain_and_released_encrypted(directory, export, tmp_path, dest):
    files, enclave = {"weights.bin.jwe": encrypt(PLAIN)}, Enclave(tmp_path, dest)

    with enclave.service:
        directory.push(export(files), **enclave.env).ok()
        run(directory.uri, dest, env=enclave.env).ok()

    assert released(directory) == files
    assert tree(dest) == {"weights.bin": PLAIN}


def test_a_signature_travels_with_the_model(directory, export, model_signer, tmp_path, dest):
    author, source = make_identity(tmp_path), export(version(1))
    signature = str(model_signer.with_key(source, author, signature=tmp_path / "churn.sig"))
    checked = {"signature": signature, "signature_key": str(author.public)}

    with pytest.raises(errors.Mismatch, match=r"no pod could verify.*missing: vocabulary\.bin"):
        push_here(source, directory.path, ignore_patterns=("vocabulary.bin",), **checked)
    with pytest.raises(errors.Mismatch):
        push_here(source, directory.path, signature=str(source / "weights.bin"))
    assert push_here(source, directory.path, **checked) == push_here(
        source, directory.path, signature=signature
    )

    assert directory.fetch(dest, signature_key=str(author.public)).keys() == {*version(1), "model.sig"}


def test_a_name_is_promoted_to_another_with_the_same_digest(directory, export, tmp_path):
    staged = push_here(export(version(1)), tmp_path / "staging")

    for source in (tmp_path / "staging", staged.uri, directory.path):
        assert push_here(source, directory.path).source_digest == staged.source_digest

    assert directory.objects().keys() == {POINTER, lock_of(version(1)), *as_released(version(1))}


def test_a_local_model_needs_no_space_in_tmpdir(s3, export):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))

    # The limit would cut short any bytecode that Python writes, and spoil it for later runs.
    env = s3.env | {"PYTHONDONTWRITEBYTECODE": 1}
    run("push", export(version(1)), s3.uri, env=env, preexec_fn=limit_files).ok()


@pytest.mark.parametrize(
    ("existing", "target", "message"),
    [
        ({"m/model.joblib": b"1"}, "m", "did not write, which running pods may read: model.joblib"),
        ({"m/releases/v1/a": b"1"}, "m", "did not write"),
        ({"m/locks/a.json": b"1"}, "m", "did not write"),
        ({"m": b"1"}, "m", "is a file"),
        ({f"m/inner/{POINTER}": b"{}"}, "m", "lies above"),
        ({f"m/{POINTER}": b"{}"}, "m/a/b", "lies inside"),
        ({}, f"m/releases/{HEX}", "is in a release"),
        ({}, f"m/releases/{HEX}/sub", "is in a release"),
        ({f"m/{release_of(version(1))}/extra": b"1"}, "m", "not the release's: extra"),
    ],
)
@pytest.mark.parametrize("prefix", ["s3", "directory"], indirect=True)
def test_a_target_that_is_not_ours_is_left_alone(prefix, export, existing, target, message):
    prefix.put(existing)

    with pytest.raises(errors.BadDestination, match=message):
        push(str(export(version(1))), f"{prefix.uri}/{target}", Settings(), Environment(prefix.env))

    assert prefix.objects() == existing


def test_a_foreign_file_stops_a_push_but_not_a_rollback(directory, export):
    first = push_here(export(version(1)), directory.path)
    push_here(export(version(2)), directory.path)
    directory.put({"README.md": b"ours", "lost+found/1": b"the volume's"})

    with pytest.raises(errors.BadDestination, match=r"may read: README\.md\. Fix"):
        push_here(export(version(3)), directory.path)
    push_here(first.uri, directory.path)

    assert released(directory) == version(1)


@pytest.mark.parametrize(
    "target",
    ["", "hf://org/model", "https://models.test/m", "models:/churn", "s3://b/a/../m", "s3://b/m?versionId=1"],
)
def test_a_target_that_cannot_be_written_is_refused_with_no_request(export, target):
    with Tunnel() as fence, pytest.raises(errors.BadConfig):
        push(str(export(version(1))), target, Settings(), Environment(fence.env()))

    assert fence.refused == []


def test_a_target_inside_the_source_is_refused(export, tmp_path):
    source = export(version(1))
    (tmp_path / "link").symlink_to(source)

    with pytest.raises(errors.BadConfig, match="lies inside the source"):
        push_here(source, tmp_path / "link/out")

    assert tree(source) == version(1)


def test_a_damaged_pointer_or_lock_file_is_replaced_and_a_newer_one_is_not(directory, export, dest):
    source = export(version(1))
    uri = push_here(source, directory.path).uri
    directory.put({POINTER: b"{", lock_of(version(1)): b"{}"})

    with pytest.raises(errors.Corrupt):
        push_here(uri, directory.path)
    with pytest.raises(errors.NotFound):
        list_releases(directory.uri, Settings(), Environment({}))
    push_here(source, directory.path)

    assert directory.fetch(dest) == version(1)
    directory.put({POINTER: b'{"schema_version": 2}'})
    directory.push(source).fails(Exit.BAD_CONFIG, "upgrade storage-initializer")


def test_a_claim_is_named_as_pods_name_it(export, tmp_path):
    pushed = push_here(
        export(version(1)), "pvc://models/churn/", pvc_mount=str(write_tree(tmp_path / "pvc", {}))
    )

    assert pushed.uri == f"pvc://models/churn/{release_of(version(1))}"
    assert tree(tmp_path / "pvc/churn" / release_of(version(1))) == version(1)


@pytest.mark.parametrize(
    "release",
    ["../other", f"{HEX}/..", f"{HEX}\n", HEX.upper(), f"sha256:{HEX}", f"s3://b/{HEX}", "", None, [HEX]],
)
def test_a_pointer_can_name_nothing_but_a_digest(release):
    with pytest.raises(errors.Corrupt, match="not a digest"):
        parse_pointer(json.dumps({"schema_version": 1, "release": release}).encode(), "the pointer")
