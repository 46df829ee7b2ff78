"""A TorchScript model in two of the forms that torch-model-archiver writes, each as KServe expects it."""

import json
import subprocess
import sys
from pathlib import Path

import torch

HANDLER = """import torch


def handle(requests, context):
    if not requests:
        handle.net = torch.jit.load(context.system_properties["model_dir"] + "/scripted.pt")
    else:
        return [handle.net(torch.tensor(request["body"])).tolist() for request in requests]
"""

net = torch.nn.Linear(1, 1, bias=False)
net.weight.data.fill_(3)
torch.jit.script(net).save("scripted.pt")
Path("handler.py").write_text(HANDLER)
for form, archive in (("default", "triple.mar"), ("no-archive", "triple")):
    for name in ("model-store", "config"):
        Path(form, name).mkdir(parents=True)
    options = ["--model-name=triple", "--version=1", "--serialized-file=scripted.pt", "--handler=handler.py"]
    options += [f"--archive-format={form}", f"--export-path={form}/model-store"]
    subprocess.run([Path(sys.executable).with_name("torch-model-archiver"), *options], check=True)
    version = {"defaultVersion": True, "marName": archive, "minWorkers": 1, "maxWorkers": 1, "batchSize": 1}
    version |= {"maxBatchDelay": 100, "responseTimeout": 120}
    snapshot = json.dumps({"name": "startup.cfg", "modelCount": 1, "models": {"triple": {"1": version}}})
    Path(form, "config/config.properties").write_text(
        f"# For KServe\nenable_envvars_config=true\nmodel_snapshot={snapshot}\n"
    )
