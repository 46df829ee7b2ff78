"""What the stock initializer left in DEST never hides the model, and what merely lies there stays."""

import json
import pickle
from pathlib import Path

import pytest

import initializer
from initializer.pipeline import container
from initializer.pipeline.leftovers import hiding_files
from tests.fs.mounting import with_mounts
from tests.fs.test_kept_files import kept
from tests.support.command import published, run, tree, write_tree
from tests.support.minio import is_download
from tests.support.quick import quick
from tests.support.samples import MIB, noise

HEADER = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + b"1"
CONFIG = {"config.json": b'{"model_type": "llama"}'}
NAMES = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
INDEX = "model.safetensors.index.json"
WHOLE = CONFIG | {"model.safetensors": WEIGHTS}
SHARDS = (
    CONFIG | dict.fromkeys(NAMES, WEIGHTS) | {INDEX: json.dumps({"weight_map": {"w": NAMES[0]}}).encode()}
)
PICKLE = pickle.dumps({"new": 1})
TRITON = {"m/config.pbtxt": b'backend: "python"\n', "m/2/model.py": b"new = 1\n"}
ALL_VERSIONS = TRITON | {"m/config.pbtxt": b'backend: "python"\nversion_policy: { all: {} }\n'}

# What is delivered, the leftovers that hide it, and those that do not.
CASES = {
    "one file beside shards": (SHARDS, ["model.safetensors"], ["pytorch_model.bin", "old/model.safetensors"]),
    "shards beside one file": (WHOLE, [INDEX, *NAMES], ["notes.json"]),
    "an adapter": (WHOLE, ["adapter_config.json"], ["tokenizer.json", "lora/adapter_config.json"]),
    "a fast tokenizer": (WHOLE | {"vocab.txt": b"a"}, ["tokenizer.json"], ["chat_template.jinja"]),
    "joblib": ({"model.pkl": PICKLE}, ["model.joblib"], ["scaler.pkl"]),
    "a higher version": (TRITON, ["m/10/model.py", "m/10/lib/x.py"], ["m/1/model.py"]),
    "another backend": ({"m/1/model.py": b"new = 1\n"}, ["m/1/model.onnx"], ["m/1/helper.onnx"]),
    "a backend that is configured": (TRITON, [], ["m/2/model.onnx"]),
    "a version that a policy serves too": (ALL_VERSIONS, [], ["m/10/model.py"]),
    "a higher SavedModel": ({"1/saved_model.pbtxt": b"meta_graphs {}"}, ["2/saved_model.pb"], ["logs/3/x"]),
}


@pytest.mark.parametrize("rerun", [False, True], ids=["first-run", "rerun"])
@pytest.mark.parametrize("case", CASES)
def test_only_what_hides_the_model_is_moved_aside(tmp_path, dest, case, rerun):
    model, hiding, harmless = CASES[case]
    source = str(write_tree(tmp_path / "m", model))
    if rerun:
        quick(source, dest).ok()
    write_tree(dest, {path: path.encode() for path in (*hiding, *harmless)})
    if rerun:
        assert hiding_files(dest, initializer.read_manifest(dest)) == sorted(hiding)

    quick(source, dest).ok(*["would hide the model"] * bool(hiding))

    assert published(dest) == model | {path: path.encode() for path in harmless}
    assert kept(dest) == sorted(path.encode() for path in hiding)
    assert all(any(path.iterdir()) for path in dest.rglob("*") if path.is_dir())
    quick(source, dest).ok("is up to date")


@pytest.mark.parametrize("stored_as", ["model.pkl", "export/model.pkl", "iris-v2.joblib"])
def test_a_named_server_does_not_get_the_leftover_for_its_model(tmp_path, dest, stored_as):
    write_tree(dest, {"model.joblib": b"old", "lost+found/#1": b""})
    source, env = str(write_tree(tmp_path / "m", {stored_as: PICKLE})), {"STORAGE_SERVER": "sklearnserver"}

    quick(source, dest, env).ok()

    assert (published(dest), kept(dest)) == ({Path(stored_as).name: PICKLE, "lost+found/#1": b""}, [b"old"])
    quick(source, dest, env).ok("is up to date")


@pytest.mark.parametrize(
    ("weights", "stem"), [(WHOLE, "other"), (SHARDS, "consolidated")], ids=["whole", "shards"]
)
def test_vllm_gets_no_other_safetensors_file(tmp_path, dest, weights, stem):
    write_tree(dest, {f"{stem}.safetensors": b"old"})
    model = weights | {"tokenizer.json": b"{}"}

    quick(str(write_tree(tmp_path / "m", model)), dest, {"STORAGE_SERVER": "vllm"}).ok()

    assert (published(dest), kept(dest)) == (model, [b"old"])


def test_an_empty_higher_version_is_removed(tmp_path, dest):
    (dest / "m/3/variables").mkdir(parents=True)

    quick(str(write_tree(tmp_path / "m", TRITON)), dest).ok()

    assert sorted(path.name for path in (dest / "m").iterdir()) == ["2", "config.pbtxt"]


def test_a_higher_version_that_is_a_volume_of_its_own_stays(tmp_path, dest):
    write_tree(dest, {"m/3/model.py": b"mounted"})
    command = with_mounts(f"mount --bind {dest}/m/3 {dest}/m/3")

    run(write_tree(tmp_path / "m", TRITON), dest, command=command).ok()

    assert tree(dest) == TRITON | {"m/3/model.py": b"mounted"}


def test_an_adapter_that_another_container_put_in_an_empty_dir_stays(tmp_path, dest, monkeypatch):
    mount = f"1 0 8:1 /var/lib/kubelet/pods/x/volumes/kubernetes.io~empty-dir/m {dest} rw - ext4 /dev/sda1 rw"
    (tmp_path / "mountinfo").write_text(mount)
    monkeypatch.setattr(container, "_MOUNT_TABLE", str(tmp_path / "mountinfo"))
    write_tree(dest, {"adapter_config.json": b"{}"})

    quick(str(write_tree(tmp_path / "m", WHOLE)), dest).ok()

    assert tree(dest) == WHOLE | {"adapter_config.json": b"{}"}


def test_a_claim_that_the_stock_initializer_filled_needs_no_space_for_a_second_copy(tmp_path, bucket, dest):
    bucket.put(files := {"w.npy": noise(3 * MIB), "labels.txt": b"cat"}, "m")
    fill = f"mount -t tmpfs -o size=4m volume {dest} && cp {write_tree(tmp_path / 'stock', files)}/* {dest}"

    result = run(bucket.uri("m"), dest, env=bucket.env(), command=with_mounts(fill, f"ls -A {dest}"))

    assert result.ok("verified").stdout.split() == [".model-manifest", "labels.txt", "w.npy"]


def test_an_older_version_of_the_same_size_is_not_taken_for_the_new_one(bucket, proxy, dest):
    bucket.put(files := {"same.npy": noise(MIB, 1), "changed.npy": noise(MIB, 2)}, "m")
    write_tree(dest, files | {"changed.npy": noise(MIB, 3)})

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()

    assert (published(dest) == files, kept(dest) == [noise(MIB, 3)]) == (True, True)
    assert [request.path.rpartition("/")[2] for request in proxy.seen(is_download)] == ["changed.npy"]
