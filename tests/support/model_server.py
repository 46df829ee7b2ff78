"""A stand-in for a server that reloads when `watch` tells it to.

It reads DEST at each load, as a real one does. If a file there holds BAD, it answers 500 and keeps what it
had, as MLServer and Triton do. It speaks their API and vLLM's, and takes any other path for a plain hook.
"""

import json
import re
from pathlib import Path

from tests.support.command import published
from tests.support.proxy import FaultProxy, Reply, Request

BAD = b"# cannot be loaded\n"


class ModelServer(FaultProxy):
    def __init__(self, dest: Path) -> None:
        self.dest = dest
        # The files of each model by its name. A hook loads all of DEST under "".
        self.loaded: dict[str, dict[str, bytes]] = {}
        self.vllm_version = "0.35.0"
        super().__init__(self._answer)

    def posts(self) -> list[Request]:
        return self.seen(lambda request: request.method == "POST")

    def _answer(self, request: Request) -> Reply:
        if request.path == "/v1/models":
            return Reply(200, body=json.dumps({"data": [{"id": name} for name in self.loaded]}).encode())
        if request.path == "/version":
            return Reply(200, body=json.dumps({"version": self.vllm_version}).encode())
        body = json.loads(request.body)
        if request.path.startswith("/v1/"):
            name, directory = body["lora_name"], body.get("lora_path")
        elif match := re.fullmatch("/v2/repository/models/(.+)/(load|unload)", request.path):
            name, directory = match[1], match[2] == "load" and self.dest / match[1]
        else:
            name, directory = "", self.dest
        if not directory:
            return Reply(404 if self.loaded.pop(name, None) is None else 200)
        files = published(Path(directory))
        if not files or any(BAD in content for content in files.values()):
            return Reply(500, body=b"the model cannot be loaded")
        self.loaded[name] = files
        return Reply(200)
