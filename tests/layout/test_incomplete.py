"""What a model itself shows to be incomplete is refused, and what merely lies beside a whole one is not."""

import json

import pytest

from tests.layout import samples as s
from tests.layout.examining import examined, without
from tests.layout.formats.models import content
from tests.layout.samples import safetensors, shard_index, under
from tests.support.command import Exit, tree, write_tree
from tests.support.samples import MIB
from tests.support.warm import forked

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
HALF = without(s.TRANSFORMER, "model.safetensors") | {INDEX: shard_index(FIRST, SECOND), FIRST: safetensors()}

STEM = "diffusion_pytorch_model"
PARTS = [f"{STEM}-0000{n}-of-00002.safetensors" for n in (1, 2)]
UNET_INDEX = f"unet/{STEM}.safetensors.index.json"
COMPONENTS = {name: ["diffusers", "Model"] for name in ("unet", "vae", "safety_checker")}
PIPELINE = {
    "model_index.json": json.dumps(
        {"_class_name": "Pipeline", "unused": [None, None], **COMPONENTS}
    ).encode(),
    f"vae/{STEM}.safetensors": safetensors(),
    UNET_INDEX: shard_index(*PARTS),
    **under("unet", dict.fromkeys(PARTS, safetensors())),
}
HALF_A_UNET = without(PIPELINE, f"unet/{PARTS[1]}")
OWN_RUNTIME = {"model-settings.json": b'{"implementation": "team.Runtime"}'}
PYTHON_BACKEND = {"model.py": b"class TritonPythonModel: ..."}
GRAPH = {"saved_model/saved_model.pb": s.SAVED_MODEL["saved_model.pb"]}
CHECKPOINT = {path.replace("variables/variables", "model.ckpt"): data for path, data in s.SAVED_MODEL.items()}
CHECKPOINT.pop("saved_model.pb")


@pytest.mark.parametrize(
    ("files", "options", "phrase"),
    [
        (HALF_A_UNET, (), PARTS[1]),
        (HALF | {SECOND: safetensors()}, ("--server=vllm", "--ignore-patterns=*.safetensors"), "every shard"),
        (s.TRANSFORMER, ("--server=transformers", "--allow-patterns=*.json,*.txt"), "the patterns leave no"),
    ],
)
def test_an_incomplete_model_is_not_published(tmp_path, dest, files, options, phrase):
    result = forked(write_tree(tmp_path / "source", files), dest, *options)
    result.fails(Exit.BAD_LAYOUT, phrase).left_unpublished(dest)


@pytest.mark.parametrize(
    ("files", "server", "code"),
    [
        (without(HALF_A_UNET, UNET_INDEX), None, "missing-shard"),
        (without(HALF_A_UNET, f"unet/{PARTS[0]}"), None, "missing-shard"),
        (PIPELINE | {f"vae/{STEM}.safetensors": safetensors()[:-1]}, None, "truncated"),
        (PIPELINE | {f"vae/{STEM}.safetensors": s.LFS_POINTER}, None, "lfs-pointer"),
        (under("export", HALF_A_UNET), None, "missing-shard"),
        (HALF_A_UNET | OWN_RUNTIME, "mlserver", "missing-shard"),
        (under("m/1", HALF_A_UNET | PYTHON_BACKEND), "triton", "missing-shard"),
        (HALF | OWN_RUNTIME, None, "missing-shard"),
        (HALF | OWN_RUNTIME, "mlserver", "missing-shard"),
        (under("m/1", HALF | PYTHON_BACKEND), "triton", "missing-shard"),
        (HALF | {"label_encoder.pkl": s.PICKLE}, None, "missing-shard"),
        (
            {FIRST: safetensors(), "tokenizer.model": b"x", "optimizer.pt": s.STATE_DICT},
            None,
            "missing-shard",
        ),
        (GRAPH, None, "missing-file"),
        (GRAPH | without(CHECKPOINT, "model.ckpt.data-00000-of-00001"), None, "missing-file"),
        (GRAPH | CHECKPOINT, "tfserving", "missing-file"),
    ],
)
def test_a_missing_part_is_refused(files, server, code):
    assert examined(files, server).codes("error") == [code]


@pytest.mark.parametrize(
    "files",
    [
        PIPELINE,
        HALF_A_UNET | {f"unet/{STEM}.fp16.safetensors": safetensors()},
        HALF_A_UNET | {"pipeline.safetensors": safetensors()},
        PIPELINE | {f"vae/{STEM}.bin": s.LFS_POINTER, "safety_checker/model.safetensors": s.LFS_POINTER},
        PIPELINE | {f"unused/{FIRST}": safetensors()},
        under("old", HALF_A_UNET) | under("new", PIPELINE),
        under("m/1", HALF | PYTHON_BACKEND) | under("m/2", PYTHON_BACKEND),
        under("m/1", under("tokenizer", without(HALF, FIRST)) | PYTHON_BACKEND),
        s.TRANSFORMER | {"model.safetensors": s.LFS_POINTER, "classifier.pkl": s.PICKLE},
        GRAPH | {"model.h5": content("model.h5")},
    ],
)
def test_a_whole_model_beside_an_incomplete_one_passes(files):
    assert examined(files).codes("error") == []


def test_a_checkpoint_lands_beside_a_saved_model_with_no_variables(tmp_path, dest):
    forked(write_tree(tmp_path / "source", GRAPH | CHECKPOINT), dest).ok()
    assert tree(dest) == GRAPH | CHECKPOINT


def test_a_whole_split_gguf_has_no_finding():
    names = [f"split-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert examined({name: content(name) for name in names}).problems == []


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ({"net.onnx": content("net.onnx")}, "*.data"),
        (under("export", GRAPH), "*/variables/*"),
        (without(HALF, FIRST), "*.safetensors"),
        ({FIRST: safetensors()}, "*-00002-of-*"),
        (without(HALF_A_UNET, f"unet/{PARTS[0]}"), "unet/*.safetensors"),
    ],
)
def test_only_the_pattern_that_leaves_a_file_out_excuses_its_absence(files, pattern):
    assert examined(files, ignore_patterns=(pattern,)).codes("error") == []
    assert examined(files, ignore_patterns=("*.md",)).codes("error") != []


def test_one_shard_may_be_asked_for_by_its_name(tmp_path, dest):
    forked(write_tree(tmp_path / "source", HALF) / FIRST, dest).ok("only 1 of 2 shards")
    assert list(tree(dest)) == [FIRST]


def test_a_version_that_was_asked_for_must_be_in_some_model():
    files = under("a/1", PYTHON_BACKEND) | under("b/1", PYTHON_BACKEND) | under("b/2", PYTHON_BACKEND)
    assert examined(files, "triton", version_policy="1,2").codes("error") == []
    assert examined(files, "triton", version_policy="1,3").codes("error") == ["absent-versions"]


def test_only_needed_keeps_both_forms_of_a_mistral_model(tmp_path, dest):
    large = safetensors(MIB // 64)
    files = HALF | dict.fromkeys((FIRST, SECOND, "consolidated.safetensors"), large)
    files |= {"params.json": b"{}", "tekken.json": b"{}"}
    assert len(large) > MIB
    env = {"STORAGE_SERVER_IMAGE": "vllm/vllm-openai:v0.11.0", "STORAGE_SERVER_ARGS": f"--model={dest}"}
    source = write_tree(tmp_path / "source", files | {"original/consolidated.00.pth": large})
    forked(source, dest, "--only-needed", env=env).ok()
    assert tree(dest) == files
