"""From MinIO into TorchServe, with the arguments that KServe gives it."""

import os
from pathlib import Path

import pytest

from tests.servers import environments
from tests.servers.serving import fetch, post
from tests.support import tools
from tests.support.command import run, write_tree

pytestmark = pytest.mark.servers

SAVE = """
import torch
net = torch.nn.Linear(1, 1, bias=False)
net.weight.data.fill_(3)
torch.jit.script(net).save("scripted.pt")
torch.save(net.state_dict(), "state.pt")
torch.save(net.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
"""
HANDLER = b"""
import torch

def handle(requests, context):
    if requests:
        net = torch.jit.load(context.system_properties["model_dir"] + "/scripted.pt")
        return [net(torch.tensor(request["body"])).tolist() for request in requests]
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, programs = (
        write_tree(tmp_path_factory.mktemp("torch"), {"handler.py": HANDLER}),
        environments.torch() / "bin",
    )
    tools.call(programs / "python", "-c", SAVE, cwd=folder)
    archiver = (programs / "torch-model-archiver", "--model-name", "triple", "--version", "2.5")
    for form in ("default", "tgz"):
        options = ("--serialized-file", "scripted.pt", "--handler", "handler.py", "--archive-format", form)
        tools.call(*archiver, *options, cwd=folder)
    return folder


def torchserve(folder: Path, scratch: Path) -> tuple[list[object], dict[str, str], int]:
    programs, port = environments.torch() / "bin", tools.free_port()
    java = tools.conda(*environments.TORCH_BASE) / "lib/jvm"
    command = [programs / "torchserve", "--start", "--foreground", "--disable-token-auth"]
    command += [f"--model-store={folder}/model-store", f"--ts-config={folder}/config/config.properties"]
    env = {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "JAVA_HOME": str(java),
        "TEMP": str(scratch),
        # For a quick start.
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    # One address for both, as in the file that we write.
    env |= dict.fromkeys(("TS_INFERENCE_ADDRESS", "TS_MANAGEMENT_ADDRESS"), f"http://127.0.0.1:{port}")
    env["TS_METRICS_ADDRESS"] = f"http://127.0.0.1:{tools.free_port()}"
    env |= {f"TS_GRPC_{role}_PORT": str(tools.free_port()) for role in ("INFERENCE", "MANAGEMENT")}
    return command, env, port


@pytest.mark.parametrize("name", ["triple.mar", "triple.tar.gz"])
def test_a_bare_archive(bucket, tmp_path, dest, saved, name):
    files = {name: (saved / name).read_bytes()}
    command, env, _ = torchserve(write_tree(tmp_path / "plain", files), tmp_path)
    with pytest.raises(RuntimeError, match="--ts-config file not found"):
        tools.call(*command, env=env, cwd=tmp_path)

    fetch(bucket, files, dest, "--server", "torchserve", "--model-name", "times3")
    command, env, port = torchserve(dest, tmp_path)
    with tools.Server(
        command, port=port, log=tmp_path / "log", env=env, cwd=tmp_path, health="/ping"
    ) as server:
        assert post(f"{server.url}/predictions/times3", [2.0]) == [6.0]


@pytest.mark.parametrize(
    ("name", "format"), [("scripted.pt", "torchscript"), ("state.pt", "pytorch"), ("legacy.pt", "pytorch")]
)
def test_what_torch_really_saves_is_told_apart(tmp_path, saved, name, format):
    folder = write_tree(tmp_path, {"weights": (saved / name).read_bytes()})
    assert run("inspect", folder, "--json").ok().json()["format"] == format
