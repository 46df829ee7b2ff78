"""From MinIO into Triton. The build on PyPI has only the Python backend, so each model is a model.py."""

import json
import shutil
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import pytest

from tests.layout.samples import APPLE_DOUBLE, under
from tests.layout.triton.cases import ACCEPTED, BASE, REFUSED
from tests.servers import environments
from tests.servers.serving import failure_of, fetch, infer
from tests.support import tools
from tests.support.command import Exit, manifest, run, write_tree

pytestmark = pytest.mark.servers

TENSORS = """\
max_batch_size: 0
input [ { name: "x" data_type: TYPE_FP64 dims: [ 1, 1 ] } ]
output [ { name: "y" data_type: TYPE_FP64 dims: [ 1, 1 ] } ]
"""
CONFIG = f'backend: "python"\n{TENSORS}instance_group [ {{ kind: KIND_CPU }} ]\n'.encode()
ENSEMBLE = f"""platform: "ensemble"\n{TENSORS}ensemble_scheduling {{ step [ {{
  model_name: "m" model_version: %d
  input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "y" }}
}} ] }}""".encode()
MULTIPLIER = b"""\
import triton_python_backend_utils as utils

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        if not config.as_dict()["input"]:
            config.add_input({"name": "x", "data_type": "TYPE_FP64", "dims": [1, 1]})
            config.add_output({"name": "y", "data_type": "TYPE_FP64", "dims": [1, 1]})
        return config

    def execute(self, requests):
        inputs = [utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [utils.InferenceResponse([utils.Tensor("y", x * %d)]) for x in inputs]
"""


def model(*versions: int, config: bytes = CONFIG) -> dict[str, bytes]:
    """Each version multiplies by its own number."""
    return {"config.pbtxt": config} | {f"{number}/model.py": MULTIPLIER % number for number in versions}


def triton(
    repository: Path, log: Path, until: str | tuple[str, ...] = (), options: Sequence[str] = ()
) -> tools.Server:
    """Waits until it is ready, or until its log holds one of the texts `until`."""
    prefix, base = environments.triton(), tools.conda(*environments.TRITON_BASE)
    home = prefix / "lib/python3.11/site-packages/pytriton/tritonserver"
    stub = "triton_python_backend_stub"
    with tools.locked(stub):
        if not (home / "backends/python" / stub).exists():
            shutil.copy(home / "python_backend_stubs/3.11" / stub, home / "backends/python")
    port = tools.free_port()
    command = [home / "bin/tritonserver", f"--model-repository={repository}"]
    command += [f"--backend-directory={home}/backends", "--http-address=127.0.0.1", f"--http-port={port}"]
    command += ["--allow-grpc=false", "--allow-metrics=false", "--exit-timeout-secs=1", *options]
    command += ["--backend-config=python,shm-default-byte-size=1048576"]
    command += [f"--backend-config=python,shm-region-prefix-name=triton-{port}-"]
    env = {"LD_LIBRARY_PATH": f"{base}/lib", "PYTHONHOME": str(base), "PYTHONDONTWRITEBYTECODE": "1"}
    texts = (until,) if isinstance(until, str) else until
    logged = (lambda: any(text in log.read_text(errors="replace") for text in texts)) if texts else None
    return _Triton(command, port=port, log=log, env=env, health="/v2/health/ready", ready=logged, timeout=60)


class _Triton(tools.Server):
    def stop(self, grace: float = 0) -> None:
        super().stop(grace)
        for region in Path("/dev/shm").glob(f"triton-{self.port}-*"):
            region.unlink(missing_ok=True)


def loads(server: tools.Server, name: str) -> bool:
    """For a server in explicit mode."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{server.url}/v2/repository/models/{name}/load", b"{}", timeout=120).close()
    except urllib.error.HTTPError:
        return False
    return True


def answering(server: tools.Server, name: str, versions: list[int]) -> list[int]:
    url = f"{server.url}/v2/models/{name}/versions"
    return [number for number in versions if infer(f"{url}/{number}", [[2.0]]) == [2.0 * number]]


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        (None, {"resnet": [3], "xception": [4]}),
        ("all", {"resnet": [1, 2, 3], "xception": [1, 2, 3, 4]}),
        ("latest:2", {"resnet": [2, 3], "xception": [3, 4]}),
        ("1,4", {"resnet": [1], "xception": [1, 4]}),
    ],
)
def test_the_versions_that_answer_are_those_in_the_manifest(bucket, tmp_path, dest, policy, served):
    files = under("models/resnet", model(1, 2, 3)) | under("models/xception", model(1, 2, 3, 4))
    result = fetch(bucket, files, dest, *(["--version-policy", policy] if policy else []), path="models")
    assert ("unreachable" in result.output) == (policy != "all")
    models = manifest(dest)["layout"]["models"]
    assert {entry["name"]: entry["versions_served"] for entry in models} == served
    with triton(dest, tmp_path / "log") as server:
        assert {m["name"]: answering(server, m["name"], m["versions_present"]) for m in models} == served
        if 2 not in served["resnet"]:
            error = infer(f"{server.url}/v2/models/resnet/versions/2", [[2.0]])
            assert error == "Request for unknown model: 'resnet' version 2 is not found"


@pytest.mark.parametrize(
    ("files", "name", "error"),
    [
        (model(1), "m", "Could not determine backend for model '1'"),
        (under("repository/m", model(1)), "m", "Could not determine backend for model 'repository'"),
        (under("m", model(1)) | {"__MACOSX/._m": APPLE_DOUBLE}, "m", "model '__MACOSX'"),
        ({"m/config.pbtxt": CONFIG, "m/model.py": MULTIPLIER % 1}, "m", "at least one version must be"),
        (under("m", model(1)) | {"e/config.pbtxt": ENSEMBLE % -1}, "e", "at least one version must be"),
        (under("m", model(1, config=b"\xef\xbb\xbf" + CONFIG)), "m", "Error parsing text-format"),
    ],
)
def test_what_a_plain_copy_breaks_is_arranged(bucket, tmp_path, dest, files, name, error):
    plain, log = write_tree(tmp_path / "plain", files), tmp_path / "log"
    assert error in failure_of(lambda: triton(plain, log), log)
    fetch(bucket, files, dest, "--server", "triton", "--model-name", "m")
    with triton(dest, log) as server:
        assert answering(server, name, [1]) == [1]


def test_a_policy_for_a_model_with_no_config(bucket, tmp_path, dest):
    files = {f"m/{number}/model.py": MULTIPLIER % number for number in (1, 2)}
    fetch(bucket, files, dest, "--server", "triton", "--version-policy", "all")
    with triton(dest, tmp_path / "log") as server:
        assert answering(server, "m", [1, 2]) == [1, 2]


@pytest.mark.parametrize(
    ("files", "code", "error"),
    [
        ({"m/config.pbtxt": CONFIG}, "no-version", "at least one version must be available"),
        ({"m/config.pbtxt": CONFIG, "m/01/model.py": MULTIPLIER % 1}, "no-version", "leading zeros"),
        (under("m", model(1)) | {"docs/a.md": b"#"}, "stray-folder", "Could not determine backend"),
        (under("m", model(1, config=CONFIG + b'name: "n"')), "name-mismatch", "must equal model name"),
        (
            under("m", model(1, config=CONFIG + b"// note")),
            "invalid-config",
            "Error parsing text-format",
        ),
        (under("m", model(1, config=CONFIG + b'backend: "python"')), "invalid-config", "multiple times"),
        (under("m", model(1, config=CONFIG + b"version_policy { latest {} }")), "no-version", "at least one"),
        (
            under("m", model(1, 2)) | {"e/config.pbtxt": ENSEMBLE % 1, "e/1/.keep": b""},
            "missing-step",
            "depends on",
        ),
    ],
)
def test_what_we_refuse_triton_refuses(tmp_path, files, code, error):
    plain, log = write_tree(tmp_path / "plain", files), tmp_path / "log"
    result = run("inspect", plain, "--server", "triton", "--json").fails(Exit.BAD_LAYOUT)
    assert json.loads(result.stdout)["findings"][0]["code"] == code
    assert error in failure_of(lambda: triton(plain, log), log)


@pytest.mark.parametrize(
    ("path", "code"), [("m/2_old/model.py", "no-version"), ("m/2/a.md", "no-model-file")]
)
def test_a_latest_version_with_no_model_file_leaves_triton_unready(tmp_path, path, code):
    plain = write_tree(tmp_path / "plain", under("m", model(1)) | {path: MULTIPLIER % 2})
    run("inspect", plain, "--server", "triton").fails(Exit.BAD_LAYOUT, code)
    with triton(plain, tmp_path / "log", until=f"model file not found in '{plain}/m/2/model.py'") as server:
        assert not tools.answers(server.port, "/v2/health/ready")


def test_triton_judges_each_config_as_we_do(tmp_path):
    texts = [*ACCEPTED, *(text for text, _ in REFUSED)]
    repository = tmp_path / "repository"
    for number, text in enumerate(texts):
        write_tree(repository / f"m{number}", model(1, config=(BASE + text).encode()))
    with triton(repository, tmp_path / "log", options=["--model-control-mode=explicit"]) as server:
        loaded = [text for number, text in enumerate(texts) if loads(server, f"m{number}")]
    assert loaded == list(ACCEPTED)
