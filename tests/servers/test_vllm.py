"""vLLM's own HTTP server judges our rules for it, and the requests with which `watch` replaces an adapter."""

import itertools
import json
import signal
import threading
from pathlib import Path

import pytest

from tests.layout.examining import without
from tests.layout.samples import LFS_POINTER, under
from tests.mutation.loaders import OFFLINE
from tests.servers import environments, smollm
from tests.servers.serving import failure_of, fetch, post
from tests.servers.smollm import ANSWER, complete
from tests.support import tools
from tests.support.command import Exit, run, start, tree, write_tree
from tests.support.tools import wait_until

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1200)]

VARIABLES = {
    **OFFLINE,
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True",
}
WEIGHTS = "model.safetensors"
# Longer than a block of the prefix cache, so that a block from another adapter would change the answer.
LONG_PROMPT = "The quick brown fox jumps over the lazy dog. " * 14 + "My favourite"
# Rounding differs this little between a cached prompt and a new one.
TOLERANCE = 0.001


def arguments_for(model: Path) -> list[str]:
    """As in KServe's and Red Hat's runtimes."""
    return ["python", "-m", "vllm.entrypoints.openai.api_server", f"--model={model}"]


def vllm(model: Path, directory: Path, *options: str) -> tools.Server:
    prefix, port = environments.vllm(), tools.free_port()
    program, *arguments = arguments_for(model)
    command = [
        *(prefix / "bin" / program, *arguments, "--served-model-name=smol", "--host=127.0.0.1"),
        *(f"--port={port}", "--enforce-eager", "--dtype=float32", "--max-model-len=512", "--max-num-seqs=4"),
        *("--max-num-batched-tokens=512", *options),
    ]
    env = VARIABLES | {"HOME": str(directory), "VLLM_CACHE_ROOT": str(prefix / "cache")}
    log = directory / "vllm.log"
    return tools.Server(command, port=port, log=log, env=env, cwd=directory, health="/health", timeout=600)


@pytest.fixture(scope="module")
def model():
    return {path: content for path, content in tree(smollm.pretrained()).items() if not path.startswith(".")}


def test_a_model_that_we_arrange_or_let_pass_answers(bucket, tmp_path, dest, model):
    """It lies in a wrapper directory, has weights of an unusual name, and a pointer that nothing opens."""
    files = without(model, WEIGHTS) | {"weights.safetensors": model[WEIGHTS], "other.bin": LFS_POINTER}
    unneeded = {"original/consolidated.00.pth": LFS_POINTER}
    pod = {
        "STORAGE_SERVER_IMAGE": "registry.redhat.io/rhaiis/vllm-cpu-rhel9",
        "STORAGE_SERVER_ARGS": "\n".join(arguments_for(dest)),
    }
    plain = write_tree(tmp_path / "plain", under("export", files))
    assert "config.json" in failure_of(lambda: vllm(plain, tmp_path), tmp_path / "vllm.log")
    bucket.put(under("export", files | unneeded))
    run(bucket.uri(), dest, "--only-needed", env=bucket.env() | pod).ok("using --server vllm")
    assert tree(dest).keys() == files.keys()
    with vllm(dest, tmp_path) as server:
        assert complete(server) == ANSWER


def with_index_of_a_lost_shard(model):
    size = int.from_bytes(model[WEIGHTS][:8], "little")
    *names, last = (name for name in json.loads(model[WEIGHTS][8 : 8 + size]) if name != "__metadata__")
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    index = {"metadata": {}, "weight_map": dict.fromkeys(names, second) | {last: first}}
    header = json.dumps({last: {"dtype": "BF16", "shape": [576], "data_offsets": [0, 1152]}}).encode()
    shard = len(header).to_bytes(8, "little") + header + bytes(1152)
    return without(model, WEIGHTS) | {first: shard, f"{WEIGHTS}.index.json": json.dumps(index).encode()}


def with_a_wider_config(model):
    config = json.loads(model["config.json"]) | {"vocab_size": 50_000}
    return model | {"config.json": json.dumps(config).encode()}


@pytest.mark.parametrize(
    ("damage", "ours", "theirs"),
    [
        (lambda model: model | {WEIGHTS: model[WEIGHTS][:-1]}, "needs at least", "incomplete metadata"),
        (with_index_of_a_lost_shard, "model-00002-of-00002.safetensors", "model-00002-of-00002.safetensors"),
        (with_a_wider_config, "vocab_size", "AssertionError"),
    ],
    ids=["truncated", "missing shard", "another model's config"],
)
def test_a_model_that_we_refuse_stops_the_server(tmp_path, dest, model, damage, ours, theirs):
    source = write_tree(tmp_path / "source", damage(model))
    run(source, dest, "--server", "vllm").fails(Exit.BAD_LAYOUT, ours)
    assert theirs in failure_of(lambda: vllm(source, tmp_path), tmp_path / "vllm.log")


def test_with_no_tokenizer_the_server_starts_and_cannot_answer(tmp_path, dest, model):
    source = write_tree(tmp_path / "source", without(model, "tokenizer.json"))
    run(source, dest, "--server", "vllm").fails(Exit.BAD_LAYOUT, "no tokenizer.json")
    with vllm(source, tmp_path) as server:
        assert "prompt cannot be empty" in complete(server)


def confidence(server, name):
    """The log probability of the next token after the long prompt, or the server's error."""
    body = {"model": name, "prompt": LONG_PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 1}
    reply = post(f"{server.url}/v1/completions", body)
    return reply["choices"][0]["logprobs"]["token_logprobs"][0] if "choices" in reply else reply["error"]


class Client(threading.Thread):
    """Asks the adapter "chat" without pause, and keeps the name of the adapter that each answer is from."""

    def __init__(self, server, expected):
        super().__init__(daemon=True)
        self.server, self.expected = server, expected
        self.answers, self.errors, self.stopped = [], [], threading.Event()

    def run(self):
        while not self.stopped.is_set():
            if isinstance(value := confidence(self.server, "chat"), float):
                names = (name for name, known in self.expected.items() if abs(value - known) < TOLERANCE)
                self.answers.append(next(names, "mixed"))
            else:
                self.errors.append(value["code"])

    def wait_for(self, name):
        """Until three further answers in a row have come from this adapter."""
        seen = len(self.answers)
        wait_until(lambda: self.answers[seen:][-3:] == [name] * 3 or not self.is_alive(), name)
        assert self.is_alive(), self.server.output()[-3000:]


def test_watch_replaces_an_adapter_while_requests_flow(bucket, tmp_path, dest, model):
    adapters = {"first": smollm.made("adapters") / "1", "second": smollm.made("adapters") / "2"}
    first, second = (without(tree(directory), "README.md") for directory in adapters.values())
    # Only the server knows its own limit on the rank.
    too_large = without(tree(smollm.made("adapters") / "3"), "README.md")
    fetch(bucket, under("base", model), tmp_path / "base", "--server", "vllm", path="base/")

    with vllm(tmp_path / "base", tmp_path, "--enable-lora", "--max-lora-rank=8") as server:
        assert complete(server) == ANSWER
        for name, directory in adapters.items():
            post(f"{server.url}/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(directory)})
        expected = {name: confidence(server, name) for name in (*adapters, "smol")}
        assert all(abs(a - b) > 10 * TOLERANCE for a, b in itertools.combinations(expected.values(), 2))
        client = Client(server, expected)

        bucket.put(first, "adapter")
        options = ("--server=vllm", "--model-name=chat", "--interval=1", "--settle=0", "--notify", server.url)
        with start("watch", bucket.uri("adapter/"), dest, *options, env=bucket.env()) as watch:
            wait_until(lambda: watch.finished or "notified" in watch.output, "the first load")
            client.start()
            client.wait_for("first")
            bucket.put(second, "adapter")
            client.wait_for("second")
            bucket.put(too_large, "adapter")
            wait_until(lambda: watch.finished or "put back" in watch.output, "the rollback")
            client.wait_for("second")
            bucket.put(first, "adapter")
            client.wait_for("first")
            client.stopped.set()
            client.join()
            watch.send(signal.SIGTERM)
            watch.wait().ok("the server refused", "max_lora_rank")

    runs = [(name, len(list(group))) for name, group in itertools.groupby(client.answers)]
    print(f"answers: {runs}, errors: {client.errors}")
    # The one request that spans a replacement may use both adapters.
    assert [name for name, count in runs if (name, count) != ("mixed", 1)] == ["first", "second", "first"]
    # This release needs an unload, after which a request finds no adapter until the load has arrived.
    assert set(client.errors) <= {404}
