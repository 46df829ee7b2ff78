"""Real servers go on predicting while `watch` follows a source through overwrites, refusals and rollbacks."""

import itertools
import json
import signal
import threading

import pytest

from tests.servers.serving import infer
from tests.servers.test_mlserver import mlserver
from tests.servers.test_triton import CONFIG, triton
from tests.support.command import published, start
from tests.support.mlflow_server import MlflowServer
from tests.support.proxy import FaultProxy
from tests.support.tools import answers, free_port, wait_until

pytestmark = pytest.mark.servers

# Each model reads its version from two files, slowly, and answers 10 times the first plus the second.
READ = """
def version(folder):
    first = int((folder / "first.txt").read_text())
    time.sleep(0.3)
    return 10.0 * first + int((folder / "second.txt").read_text())
"""
FOR_MLSERVER = f"""import pathlib, time, asyncio, numpy
from mlserver import MLModel, types
from mlserver.codecs import NumpyCodec
{READ}
class Pair(MLModel):
    async def load(self):
        self.answer = await asyncio.to_thread(version, pathlib.Path(__file__).parent)
        return True

    async def predict(self, request):
        output = NumpyCodec.encode_output("y", numpy.array([self.answer]))
        return types.InferenceResponse(model_name=self.name, outputs=[output])
"""
FOR_TRITON = f"""import pathlib, time, numpy
import triton_python_backend_utils as utils
{READ}
class TritonPythonModel:
    def initialize(self, _):
        self.answer = version(pathlib.Path(__file__).parent)

    def execute(self, requests):
        return [utils.InferenceResponse([utils.Tensor("y", numpy.array([[self.answer]]))]) for _ in requests]
"""


def files_for(server, number, *, broken=False):
    if server == "mlserver":
        folder, config, code = "", "model-settings.json", {"pair.py": FOR_MLSERVER.encode()}
        content = json.dumps({"name": "churn", "implementation": "pair.Pair"}).encode()
    else:
        folder, config, code = "churn/1/", "churn/config.pbtxt", {"churn/1/model.py": FOR_TRITON.encode()}
        content = CONFIG
    numbers = {f"{folder}{name}.txt": b"%d" % number for name in ("first", "second")}
    return code | numbers | {config: content[:-9] if broken else content}


class Client(threading.Thread):
    """Asks without pause, and keeps every answer or error."""

    def __init__(self, url):
        super().__init__(daemon=True)
        self.url, self.answers, self.stopped = url, [], threading.Event()

    def run(self):
        while not self.stopped.is_set():
            try:
                self.answers.append(infer(self.url, [[1.0]]))
            except OSError as error:
                self.answers.append(repr(error))

    def wait_for(self, answer):
        wait_until(lambda: self.answers[-20:] == [[answer]] * 20, f"the answer {answer}")


@pytest.mark.parametrize("server", ["mlserver", "triton"])
def test_no_request_fails_and_each_answer_is_of_one_version(server, bucket, tmp_path, dest):
    # The server can start only once the model is in place, so the sidecar is given a port that leads to it.
    port, relay = free_port(), free_port()

    with MlflowServer(tmp_path / "mlflow", bucket=bucket) as registry:

        def release(number, **options):
            bucket.put(files_for(server, number, **options), f"v{number}")
            registry.set_alias(
                "churn", "champion", version := registry.register("churn", bucket.uri(f"v{number}"))
            )
            return version

        first = release(1)
        words = [
            "--server",
            server,
            "--interval=1",
            "--settle=0",
            "--notify",
            f"http://127.0.0.1:{relay}",
            "--listen",
            f"127.0.0.1:{port}",
        ]
        with start(
            "watch", "models:/churn@champion", dest, *words, env=bucket.env() | registry.env()
        ) as watch:
            wait_until(lambda: watch.finished or answers(port, "/ready"), "the first model")
            explicit = ["--model-control-mode=explicit", "--load-model=churn"]
            log = tmp_path / "server.log"
            serving = (
                mlserver(dest, log, name="churn")
                if server == "mlserver"
                else triton(dest, log, options=explicit)
            )
            with serving, FaultProxy(serving.url, relay):
                client = Client(f"{serving.url}/v2/models/churn")
                client.start()
                client.wait_for(11)

                release(2)
                client.wait_for(22)
                bucket.put(files_for(server, 3), "v2")
                client.wait_for(33)
                release(4, broken=True)
                wait_until(lambda: "stays in place" in watch.output, "the bad version to be reported")
                seen = len(client.answers)
                wait_until(lambda: len(client.answers) > seen + 200, "more answers")
                assert client.answers[-1] == [33]
                bucket.put(files_for(server, 4), "v4")
                client.wait_for(44)
                registry.set_alias("churn", "champion", first)
                client.wait_for(11)

                client.stopped.set()
                client.join()
            watch.send(signal.SIGTERM)
            result = watch.wait().ok()

    assert [answer for answer, _ in itertools.groupby(client.answers)] == [[11], [22], [33], [44], [11]]
    assert result.stderr.count("stays in place") == 1


@pytest.mark.parametrize("server", ["mlserver", "triton"])
def test_a_refused_version_is_replaced_by_the_last_one_that_loaded(server, bucket, tmp_path, dest):
    port, relay = free_port(), free_port()
    options = [f"--server={server}", "--interval=1", "--settle=0", f"--notify=http://127.0.0.1:{relay}"]
    good = files_for(server, 1)
    # No check of ours can know that the model's own code will fail on this.
    unloadable = {path: b"no number" for path in good if path.endswith("second.txt")}

    def watching():
        return start(
            "watch", bucket.uri("m/"), dest, *options, f"--listen=127.0.0.1:{port}", env=bucket.env()
        )

    def serving():
        log, explicit = tmp_path / "server.log", ["--model-control-mode=explicit", "--load-model=churn"]
        return (
            mlserver(dest, log, name="churn") if server == "mlserver" else triton(dest, log, options=explicit)
        )

    def wait_for(running, text):
        wait_until(lambda: running.finished or text in running.output, repr(text))
        assert text in running.output, running.output

    bucket.put(good, "m")
    with watching() as first:
        wait_until(lambda: first.finished or answers(port, "/ready"), "the first model")
        with serving() as real:
            client = Client(f"{real.url}/v2/models/churn")
            client.start()
            with FaultProxy(real.url, relay):
                wait_until(lambda: first.finished or b'"accepted": "' in read_record(dest), "acceptance")
            # The server cannot be reached, so the bad version is still in DEST when the sidecar is killed.
            bucket.put(unloadable, "m")
            wait_for(first, "cannot notify")
            wait_until(lambda: first.output.count("is ready") == 2, "the bad version")
            first.send(signal.SIGKILL)
            first.wait()
            assert model_in(dest) == good | unloadable

            with FaultProxy(real.url, relay), watching() as second:
                wait_for(second, "put back")
                wait_for(second, "notified")
                assert answers(port, "/ready")
                second.send(signal.SIGTERM)
                second.wait().ok("the server refused", "ValueError")
            client.stopped.set()
            client.join()

    assert {tuple(answer) for answer in client.answers} == {(11,)}
    assert model_in(dest) == good
    with serving() as restarted:
        assert infer(f"{restarted.url}/v2/models/churn", [[1.0]]) == [11]


def model_in(dest):
    return {path: content for path, content in published(dest).items() if "__pycache__" not in path}


def read_record(dest):
    return b"".join(path.read_bytes() for path in dest.glob(".initializer-watch"))
