"""Two replicas of the webhook behind the real API server, with the permissions that its page lists."""

import base64
import contextlib
import itertools
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from initializer.commands.webhook import certificate
from initializer.commands.webhook.certificate import KeyPair, split_bundle
from tests.cluster import stock
from tests.cluster.apiserver import Refused
from tests.support import tools
from tests.support.command import COMMAND
from tests.support.webhook import IMAGE, SETTINGS, Webhook, kubeconfig, mount

pytestmark = pytest.mark.cluster

DIGEST = "sha256:" + "ab" * 32
GROUP = "admissionregistration.k8s.io"
_numbers = itertools.count()


def rule(group, resource, verbs, *names):
    return {"apiGroups": [group], "resources": [resource], "verbs": verbs, "resourceNames": list(names)}


class Installation:
    """A namespace that the webhook runs in and mutates. Each replica has an entry, so each must answer."""

    def __init__(self, cluster, folder):
        self.cluster, self.name = cluster, f"replicas-{next(_numbers)}"
        self.ports = [tools.free_port(), tools.free_port()]
        self.settings = mount(folder / "settings", SETTINGS)
        cluster.add_namespace(self.name, "baseline")
        policies = ("mutatingadmissionpolicies", "mutatingadmissionpolicybindings")
        self._grant(
            "ClusterRole",
            rule("", "namespaces", ["get"]),
            rule(GROUP, "mutatingwebhookconfigurations", ["get", "watch", "patch"], self.name),
            *(rule(GROUP, plural, ["delete"], "storage-initializer") for plural in policies),
        )
        self._grant(
            "Role",
            rule("", "secrets", ["create"]),
            rule("", "secrets", ["get", "watch", "update"], f"{self.name}-tls"),
            rule("", "events", ["create"]),
        )
        user = {"token": cluster.kubectl("create", "token", "default", "-n", self.name)}
        config = kubeconfig(folder / "kubeconfig", f"https://127.0.0.1:{cluster.port}", user)
        self.env = {"KUBECONFIG": config, "STORAGE_WEBHOOK_NAME": self.name, "POD_NAMESPACE": self.name}

    def _grant(self, kind, *rules):
        group = "rbac.authorization.k8s.io"
        metadata = {"name": self.name} | ({"namespace": self.name} if kind == "Role" else {})
        role = {"apiVersion": f"{group}/v1", "kind": kind, "metadata": metadata}
        binding = {
            "kind": f"{kind}Binding",
            "roleRef": {"apiGroup": group, "kind": kind, "name": self.name},
            "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": self.name}],
        }
        self.cluster.apply([role | {"rules": list(rules)}, role | binding])

    def configuration(self, host="127.0.0.1"):
        pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        entries = [
            {
                "name": f"port-{port}.storage-initializer.example",
                "clientConfig": {"url": f"https://{host}:{port}/mutate"},
                "rules": [pods],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}},
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            }
            for port in self.ports
        ]
        kind = {"apiVersion": f"{GROUP}/v1", "kind": "MutatingWebhookConfiguration"}
        return kind | {"metadata": {"name": self.name}, "webhooks": entries}

    @contextlib.contextmanager
    def replicas(self, command=COMMAND):
        """Both wait for the configuration, so that they race for the Secret when it comes."""
        with contextlib.ExitStack() as stack:
            started = [
                Webhook(self.settings, env=self.env, port=port, command=command) for port in self.ports
            ]
            for replica in started:
                stack.push(replica)
            for replica in started:
                replica.wait_for("cannot read the MutatingWebhookConfiguration")
                assert not replica.is_ready()
            self.cluster.apply([self.configuration()])
            stack.callback(self.cluster.kubectl, "delete", objects=[self.configuration()])
            tools.wait_until(lambda: all(replica.is_ready() for replica in started), "readiness", 60)
            yield started

    def bundles(self):
        entries = self.cluster.get("mutatingwebhookconfiguration", self.name, self.name)["webhooks"]
        return [split_bundle(base64.b64decode(one["clientConfig"].get("caBundle", ""))) for one in entries]

    def stored(self):
        data = self.cluster.get("secret", f"{self.name}-tls", self.name)["data"]
        return KeyPair.load(base64.b64decode(data["tls.crt"]), base64.b64decode(data["tls.key"]))

    def pod(self):
        pod = stock.llm("s3://models/chat")
        pod["metadata"]["namespace"] = self.name
        return pod

    def admit(self):
        """Return the initializer of a pod in a dry run."""
        (own,) = self.cluster.admit(self.pod())["spec"]["initContainers"]
        assert own["image"] == IMAGE
        return own

    @contextlib.contextmanager
    def admitting(self):
        """Fail if any of a stream of pods is refused during the block."""
        is_over = threading.Event()

        def admit_until_over():
            while not is_over.wait(0.1):
                self.admit()
            self.admit()

        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(admit_until_over)
            try:
                yield
            finally:
                is_over.set()
            stream.result()


@pytest.fixture
def installed(cluster, installer, tmp_path):
    # The chart's webhook would change the same pods.
    installer.remove()
    return Installation(cluster, tmp_path)


def wait_until_served(installed, replicas, *, instead_of):
    def has_changed():
        served = {replica.certificate().encode() for replica in replicas}
        return instead_of not in served and served == {installed.stored().certificate}

    tools.wait_until(has_changed, "a new certificate on both replicas", 60)


def test_replicas_share_a_certificate_and_rotate_it_with_no_pod_refused(installed, cluster, monkeypatch):
    code = "from initializer.commands.webhook import rotation; rotation.OVERLAP_SECONDS = 12"
    command = (sys.executable, "-c", f"{code}; from initializer import cli; cli.run()")
    secret = ("secret", f"{installed.name}-tls", "-n", installed.name)

    with installed.replicas(command) as replicas, installed.admitting():
        first = installed.stored()
        assert [replica.certificate().encode() for replica in replicas] == [first.certificate] * 2
        assert installed.bundles() == [{first.leaf}] * 2

        cluster.kubectl("delete", *secret)
        wait_until_served(installed, replicas, instead_of=first.certificate)

        second = installed.stored()
        monkeypatch.setattr(certificate, "_LIFETIME", timedelta(days=100))
        aging = KeyPair.generate(["127.0.0.1"])
        texts = {"tls.crt": aging.certificate.decode(), "tls.key": aging.key.decode()}
        cluster.kubectl("patch", *secret, "--patch", json.dumps({"stringData": texts}))
        wait_until_served(installed, replicas, instead_of=second.certificate)
        assert installed.stored().expires > aging.expires + timedelta(days=200)

        tools.wait_until(
            lambda: installed.bundles() == [{installed.stored().leaf}] * 2, "one certificate", 60
        )
        assert not any("cannot watch" in replica.running.output for replica in replicas)


def test_a_wiped_bundle_is_restored_and_a_new_address_is_covered(installed, cluster):
    with installed.replicas() as replicas:
        first = installed.stored()

        cluster.kubectl("replace", objects=[installed.configuration()])
        tools.wait_until(lambda: installed.bundles() == [{first.leaf}] * 2, "the bundle", 20)
        installed.admit()

        cluster.kubectl("replace", objects=[installed.configuration("localhost")])
        wait_until_served(installed, replicas, instead_of=first.certificate)
        installed.admit()


def test_a_day_in_service(installed, cluster):
    name = installed.name
    with installed.replicas() as replicas:
        for digest in (DIGEST, DIGEST.replace("ab", "cd")):
            pin = f"storage-initializer/expect-digest={digest}"
            cluster.kubectl("annotate", "--overwrite", "namespace", name, pin)
            assert {"name": "STORAGE_EXPECT_DIGEST", "value": digest} in installed.admit()["env"]

        mount(installed.settings, SETTINGS | {"pickles": "nnoe"})
        events = ("get", "events", "-n", name, "--field-selector=reason=InvalidSettings", "--output=json")
        tools.wait_until(lambda: "setting pickles" in cluster.kubectl(*events), "an event", 20)
        with pytest.raises(Refused, match=r"Warning: .*setting pickles"):
            installed.admit()
        mount(installed.settings, SETTINGS)
        for replica in replicas:
            replica.wait_for("loaded the settings", times=2)

        for replica in replicas:
            replica.running.send(signal.SIGTERM)
            replica.wait_for("stopping on SIGTERM")
        installed.admit()
        for replica in replicas:
            assert "cannot delete" not in replica.running.wait(60).ok().output
