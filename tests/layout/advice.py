"""For each finding: a model that gets it, words of the advice, and the model once that has been followed."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tests.layout import building as b
from tests.layout import samples as s
from tests.layout.building import INDEX, llama, llama_shapes, lora, shard_name, sharded
from tests.layout.examining import without
from tests.layout.formats.models import content
from tests.layout.samples import under
from tests.layout.triton import test_graph as g
from tests.layout.triton.test_repository import CALL_M, PROGRAM, PYTHON, ensemble, member


@dataclass(frozen=True)
class Advice:
    code: str
    # Words of the finding's fix.
    phrase: str
    server: str | None
    files: Mapping[str, bytes]
    # What following it does. A file is uploaded, renamed if the value is a path, or deleted if it is None.
    changes: Mapping[str, bytes | str | None] = field(default_factory=dict)
    # The fields of Settings that following it sets.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Fields of Settings and of Tree that hold from the start.
    settings: Mapping[str, Any] = field(default_factory=dict)
    tree: Mapping[str, Any] = field(default_factory=dict)

    def followed(self) -> dict[str, bytes]:
        files = without(self.files, *self.changes)
        for path, change in self.changes.items():
            if change is not None:
                files |= {change: self.files[path]} if isinstance(change, str) else {path: change}
        return files


# These only describe a model, or say what was not checked.
WITHOUT_ADVICE = {"external-base", "more-findings", "names-only", "partly-checked", "written-by"}
# These advise how to start the server, which changes nothing that a run sees. The model is published.
FOR_THE_SERVER = {"gguf-only", "needs-server-option"}

WEIGHTS, MODEL, PBTXT, SETTINGS = "model.safetensors", "model.joblib", "m/config.pbtxt", "model-settings.json"
LLAMA = llama()
BARE = without(LLAMA, WEIGHTS)
SHARDED = BARE | sharded(llama_shapes())
STALE = SHARDED | {INDEX: sharded(llama_shapes(), total=3)[INDEX]}
SECOND = {shard_name(2): SHARDED[shard_name(2)]}
META = {
    "params.json": b'{"dim": 8}',
    "consolidated.00.pth": s.STATE_DICT,
    "tokenizer.model": b.sentencepiece(20),
}
MISTRAL = {"params.json": b"{}", "consolidated.safetensors": LLAMA[WEIGHTS], "tekken.json": b"{}"}
PARTS = {name: content(name) for name in ("split-00001-of-00002.gguf", "split-00002-of-00002.gguf")}
TORCH = {"model.pt": s.STATE_DICT, "net.py": s.NET}
OWN_CLASS = {"model_class": "Net"}
TRITON = under("m", PYTHON)
VERSIONS = TRITON | {"m/2/model.py": PROGRAM}
STORE = {"model-store/m.mar": s.ARCHIVE}
SKLEARN = {"implementation": "mlserver_sklearn.SKLearnModel"}
TREE = {MODEL: s.dumped(s.fitted_tree())}
OF_A_TEAM = {MODEL: b"\x80\x02cteam_features\nScaler\n)\x81."}
OF_A_SCRIPT = {MODEL: b"\x80\x02c__main__\nScaler\n)\x81."}
MLFLOW = {"MLmodel": s.MLMODEL, "model.pkl": s.PICKLE}
BOM = b"\xef\xbb\xbf"

ADVICE = [
    # Damage
    Advice("lfs-pointer", "git lfs pull", None, {MODEL: s.LFS_POINTER}, {MODEL: s.PICKLE}),
    Advice("error-page", "direct link", None, {MODEL: b"<html>"}, {MODEL: s.PICKLE}),
    Advice("truncated", "upload the file again", None, {MODEL: s.PICKLE[:-3]}, {MODEL: s.PICKLE}),
    Advice("too-long", "upload the file again", "vllm", LLAMA | {WEIGHTS: LLAMA[WEIGHTS] * 2}, LLAMA),
    Advice("damaged", "remove it", "vllm", LLAMA | {"config.json": b"// a\n" + LLAMA["config.json"]}, LLAMA),
    Advice(
        "wrong-format",
        "choose the server",
        "sklearnserver",
        {MODEL: s.XGBOOST_JSON},
        {MODEL: "model.json"},
        {"server": "xgbserver"},
    ),
    Advice(
        "missing-file",
        "upload what is missing",
        None,
        {"net.onnx": content("net.onnx")},
        {"net.onnx.data": content("net.onnx.data")},
    ),
    Advice("missing-shard", "upload what is missing", "vllm", without(SHARDED, *SECOND), SECOND),
    Advice("missing-shard", "the one that was saved with them", "vllm", STALE, {INDEX: SHARDED[INDEX]}),
    Advice(
        "missing-shard", "delete it and set --server", None, STALE, {INDEX: None}, {"server": "transformers"}
    ),
    Advice(
        "incomplete-shards",
        "upload the rest",
        None,
        {"a.onnx": s.ONNX, shard_name(1): SHARDED[shard_name(1)]},
        SECOND,
    ),
    Advice(
        "missing-tensor",
        "one save_pretrained",
        None,
        SHARDED | {shard_name(2): SHARDED[shard_name(1)]},
        SECOND,
    ),
    Advice(
        "split-file",
        "under their own names",
        "llamacpp",
        {"m.gguf": b"".join(PARTS.values())},
        {"m.gguf": None} | PARTS,
    ),
    Advice(
        "split-file",
        "with cat",
        "llamacpp",
        {"m.gguf.aa": s.GGUF[:99], "m.gguf.ab": s.GGUF[99:]},
        {"m.gguf.aa": None, "m.gguf.ab": None, "m.gguf": s.GGUF[:99] + s.GGUF[99:]},
    ),
    Advice(
        "unused-index",
        "correct the allow",
        "vllm",
        BARE | {INDEX: SHARDED[INDEX]},
        SHARDED,
        {"ignore_patterns": ()},
        {"ignore_patterns": ("*.safetensors",)},
    ),
    # Text and names
    Advice(
        "byte-order-mark",
        "no byte order mark",
        None,
        LLAMA | {"config.json": BOM + LLAMA["config.json"]},
        LLAMA,
    ),
    Advice(
        "line-endings",
        "dos2unix",
        None,
        {"model.bst": s.LIGHTGBM.replace(b"\n", b"\r\n")},
        {"model.bst": s.LIGHTGBM},
    ),
    Advice(
        "windows-path",
        "set --server",
        None,
        {"a\\model.joblib": s.PICKLE},
        options={"server": "sklearnserver"},
    ),
    Advice(
        "misnamed-file",
        "rename it to config.pbtxt",
        "triton",
        {f"{PBTXT}.txt": b"#", "m/1/model.onnx": s.ONNX},
        {f"{PBTXT}.txt": PBTXT},
    ),
    Advice(
        "invalid-config",
        'add "metadata": {}',
        "transformers",
        SHARDED | {INDEX: SHARDED[INDEX].replace(b'"metadata": {}, ', b"")},
        {INDEX: SHARDED[INDEX]},
    ),
    Advice(
        "unquoted-version",
        "in quotes",
        None,
        {MODEL: s.PICKLE, SETTINGS: b.as_json(SKLEARN | {"parameters": {"version": 1}})},
        {SETTINGS: b.as_json(SKLEARN | {"parameters": {"version": "1"}})},
    ),
    # Placement
    Advice(
        "no-model",
        "the server for its format",
        "tfserving",
        {MODEL: s.PICKLE},
        options={"server": "sklearnserver"},
    ),
    Advice(
        "misplaced", "set --server", None, under("export", s.SAVED_MODEL), options={"server": "tfserving"}
    ),
    Advice(
        "ambiguous",
        "leave the others out",
        "seldon-sklearn",
        {"a.pkl": s.PICKLE, "b.pkl": s.PICKLE},
        {"b.pkl": None},
        {"ignore_patterns": ("b.pkl",)},
    ),
    Advice(
        "path-taken",
        "remove one",
        "vllm",
        under("a", LLAMA) | {"tokenizer.json": b"{}"},
        {"tokenizer.json": None},
    ),
    Advice("stray-folder", "move it out", "triton", TRITON | {"docs/a.md": b"#"}, {"docs/a.md": "a.md"}),
    Advice(
        "wrong-model",
        "choose a server",
        "sklearnserver",
        {"model.cbm": s.CATBOOST, "scaler.pkl": s.PICKLE},
        options={"server": "mlserver"},
    ),
    Advice(
        "versions-as-models",
        "point the URI at 2/",
        "sklearnserver",
        {"1/a.pkl": s.PICKLE, "2/a.pkl": s.PICKLE},
        {"1/a.pkl": None, "2/a.pkl": "a.pkl"},
    ),
    Advice(
        "unknown-format",
        "add a settings file",
        "mlserver",
        {"model.own": b"own"},
        {SETTINGS: b'{"implementation": "own.Runtime"}'},
        settings={"mlserver_runtime": "auto"},
    ),
    # Hugging Face
    Advice("no-config", "release in Hugging Face's format", "vllm", META, dict.fromkeys(META) | LLAMA),
    Advice("no-config", "set --server vllm", "transformers", MISTRAL, options={"server": "vllm"}),
    Advice(
        "no-index",
        "all that save_pretrained wrote",
        "transformers",
        BARE | {"a.safetensors": LLAMA[WEIGHTS], "b.safetensors": s.safetensors()},
        LLAMA,
    ),
    Advice("no-tokenizer", "save_pretrained", "vllm", without(LLAMA, "tokenizer.json"), LLAMA),
    Advice(
        "no-processor",
        "save_pretrained",
        "vllm",
        llama(vision_config={"a": 1}),
        {"preprocessor_config.json": b"{}"},
    ),
    Advice("no-pooling", "save method wrote", "tei", LLAMA, {"1_Pooling/config.json": b"{}"}),
    Advice("shadowed-weights", "delete the weights", "transformers", LLAMA | SHARDED, {WEIGHTS: None}),
    Advice(
        "mixed-weights",
        "remove those",
        "vllm",
        LLAMA | {"old.safetensors": llama(llama_shapes(width=4))[WEIGHTS]},
        {"old.safetensors": None},
    ),
    Advice("config-mismatch", "one call of save_pretrained", "vllm", llama(num_hidden_layers=5), LLAMA),
    Advice(
        "tokenizer-mismatch",
        "upload the tokenizer",
        "vllm",
        LLAMA | {"tokenizer.json": b.tokenizer(99)},
        LLAMA,
    ),
    Advice(
        "adapter-mismatch",
        "fetch the base model",
        "vllm",
        LLAMA | under("lora", lora(16)),
        llama(llama_shapes(width=16), hidden_size=16),
        tree={"pairs": ("", "lora")},
    ),
    # Python code
    Advice("syntax-error", "correct it", "triton", TRITON | {"m/1/model.py": PROGRAM + b"("}, TRITON),
    Advice("no-class", "TritonPythonModel", "triton", TRITON | {"m/1/model.py": b"class Model: ..."}, TRITON),
    Advice(
        "no-class-file",
        "upload the file",
        "pytorchserver",
        without(TORCH, "net.py"),
        TORCH,
        settings=OWN_CLASS,
    ),
    Advice(
        "invalid-class-file",
        "correct it",
        "pytorchserver",
        TORCH | {"net.py": b"("},
        TORCH,
        settings=OWN_CLASS,
    ),
    Advice(
        "bad-module-name",
        "rename it to my_net.py",
        None,
        {"model.pt": s.STATE_DICT, "my-net.py": s.NET},
        {"my-net.py": "my_net.py"},
    ),
    Advice("class-name", "--model-class", "pytorchserver", TORCH, options=OWN_CLASS),
    Advice("no-pyfunc", "predict method", "mlflow", MLFLOW | {"MLmodel": b"flavors: {sklearn: {}}"}, MLFLOW),
    Advice("needs-training-script", "into a module", "sklearnserver", OF_A_SCRIPT, OF_A_TEAM),
    # Libraries
    Advice(
        "needs-module",
        "name it in --runtime",
        "sklearnserver",
        OF_A_TEAM,
        options={"runtime": "team-features==1.0"},
    ),
    Advice(
        "runtime-mismatch",
        "joblib 1.2 or later",
        "sklearnserver",
        TREE,
        options={"runtime": "joblib==1.2"},
        settings={"runtime": "joblib==1.1"},
    ),
    Advice(
        "runtime-mismatch",
        "xgboost 3.0 or earlier",
        "xgbserver",
        {"model.bst": content("old.bst")},
        options={"runtime": "xgboost==3.0.5"},
        settings={"runtime": "xgboost==3.2.0"},
    ),
    Advice(
        "runtime-mismatch",
        "save it again as model.json",
        None,
        {"model.bst": content("old.bst")},
        {"model.bst": None, "model.json": s.XGBOOST_JSON},
        settings={"runtime": "xgboost==3.2.0"},
    ),
    Advice(
        "runtime-differs",
        "use the declared version",
        "mlflow",
        MLFLOW | {"requirements.txt": b"pandas==2.2.0"},
        options={"runtime": "pandas==2.2.0"},
        settings={"runtime": "pandas==1.5.3"},
    ),
    Advice(
        "runtime-unchecked",
        "load it once",
        None,
        {MODEL: s.dumped([1] * 99, compress="gzip")[:12]},
        {MODEL: pickle.dumps([1] * 99)},
        settings={"runtime": "python==3.11"},
    ),
    # Triton
    Advice("too-deep", "set --server triton", None, PYTHON, options={"server": "triton"}),
    Advice("too-shallow", "point the URI", None, under("a", TRITON), {f"a/{path}": path for path in TRITON}),
    Advice(
        "no-version",
        "m/1/",
        "triton",
        {PBTXT: PYTHON["config.pbtxt"], "m/01/model.py": PROGRAM},
        {"m/01/model.py": "m/1/model.py"},
    ),
    Advice(
        "no-backend", "set backend", "triton", {PBTXT: b"#", "m/1/own": b"own"}, {PBTXT: b'backend: "own"'}
    ),
    Advice(
        "no-model-file",
        "set default_model_filename",
        "triton",
        {PBTXT: PYTHON["config.pbtxt"], "m/1/serve.py": PROGRAM},
        {PBTXT: PYTHON["config.pbtxt"] + b' default_model_filename: "serve.py"'},
    ),
    Advice(
        "name-mismatch", "remove the name", "triton", TRITON | {PBTXT: b'name: "n" backend: "python"'}, TRITON
    ),
    Advice("unknown-field", "write backend", "triton", TRITON | {PBTXT: b'backnd: "python"'}, TRITON),
    Advice(
        "graph-mismatch",
        "write TYPE_FP32",
        "triton",
        g.repository(g.config(kind="INT64")),
        g.repository(g.config()),
    ),
    Advice(
        "graph-mismatch",
        "write dims: [4]",
        "triton",
        g.repository(g.config("dims: 5")),
        g.repository(g.config("dims: [4]")),
    ),
    Advice(
        "graph-mismatch",
        "max_batch_size: 0",
        "triton",
        g.repository(g.config(), g.FIXED),
        {PBTXT: g.config("dims: [1, 4]", "dims: [1, 2]", batch=0).encode()},
    ),
    Advice("missing-step", "add it", "triton", ensemble("e", CALL_M), member()),
    Advice(
        "invalid-step", "agree", "triton", member(x="TYPE_INT32 dims: 4") | ensemble("e", CALL_M), member()
    ),
    Advice(
        "circular-ensemble",
        "remove one",
        "triton",
        member() | ensemble("e", ("m", "x", "x", "a"), ("e", "x", "a", "y")),
        ensemble("e", CALL_M),
    ),
    Advice("unserved-versions", "--version-policy", "triton", VERSIONS, options={"version_policy": "all"}),
    Advice("absent-versions", "upload it", "triton", TRITON, VERSIONS, settings={"version_policy": "1,2"}),
    # TensorFlow Serving and TorchServe
    Advice(
        "no-serve-tag",
        "tags=['serve']",
        "tfserving",
        under("1", g.tagged(["train"])),
        under("1", g.tagged(["serve"])),
    ),
    Advice("bad-model-name", "use letters", "torchserve", {"a b.mar": s.ARCHIVE}, {"a b.mar": "a-b.mar"}),
    Advice(
        "missing-setting",
        "add a model_snapshot",
        "torchserve",
        STORE | {"config/config.properties": b"#"},
        {"config/config.properties": b'model_snapshot={"models": {"m": {"1.0": {"marName": "m.mar"}}}}'},
    ),
]
