"""Real models from huggingface.co, through MinIO, into transformers and ONNX Runtime."""

import os
from pathlib import Path

import pytest

from tests.layout.samples import LFS_POINTER, under
from tests.servers import environments
from tests.servers.serving import PROGRAMS, fetch, from_the_hub
from tests.support import tools
from tests.support.command import Exit, manifest, run, write_tree
from tests.support.samples import tar_of

pytestmark = pytest.mark.servers

NEARER = "A kitten lies on the rug."
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def files_of(repository: str, *names: str) -> dict[str, bytes]:
    folder = from_the_hub(repository, *names)
    return {os.path.basename(name): (folder / name).read_bytes() for name in names}


def embed(library: str, folder: Path) -> str:
    prefix = environments.torch() if library == "transformers" else environments.onnxruntime()
    # By a relative path: with no config.json, transformers guesses from any "t5" or "opt" in the path.
    command = (prefix / "bin/python", PROGRAMS / "embed.py", library, ".")
    return tools.call(*command, env=OFFLINE, cwd=folder).strip()


@pytest.fixture(scope="module")
def minilm():
    names = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    return files_of("sentence-transformers/all-MiniLM-L6-v2", *names)


def test_an_archive_with_a_wrapper_folder(bucket, tmp_path, dest, minilm):
    files = under("minilm", minilm)
    with pytest.raises(RuntimeError, match="Unrecognized model"):
        embed("transformers", write_tree(tmp_path / "plain", files))
    fetch(bucket, {"minilm.tar": tar_of(files)}, dest, "--server", "huggingface", path="minilm.tar")
    assert [f for f in manifest(dest)["layout"]["findings"] if f["severity"] != "info"] == []
    assert embed("transformers", dest) == NEARER


@pytest.mark.parametrize(
    ("damage", "ours", "theirs"),
    [
        (lambda _: LFS_POINTER, "Git LFS pointer", "header too large"),
        (lambda weights: weights[:-1], "needs at least", "incomplete metadata"),
    ],
)
def test_weights_that_we_refuse_do_not_load(bucket, tmp_path, dest, minilm, damage, ours, theirs):
    files = minilm | {"model.safetensors": damage(minilm["model.safetensors"])}
    bucket.put(files)
    run(bucket.uri(), dest, env=bucket.env()).fails(Exit.BAD_LAYOUT, ours)
    with pytest.raises(RuntimeError, match=theirs):
        embed("transformers", write_tree(tmp_path / "plain", files))


def test_a_bare_onnx_file_lands_where_tritons_backend_opens_it(bucket, tmp_path, dest):
    files = files_of("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json")
    files["minilm.onnx"] = files.pop("model.onnx")
    with pytest.raises(RuntimeError, match="NO_SUCHFILE"):
        embed("onnxruntime", write_tree(tmp_path / "plain", files))
    fetch(bucket, files, dest, "--server", "triton")
    assert embed("onnxruntime", dest / "minilm/1") == NEARER
