"""A whole cluster of one node in the guest: etcd, the API server, its controllers, a scheduler and a kubelet.

There is no kube-proxy. The API server listens on its Service's own address, and calls a webhook at the
addresses of its pods.
"""

import json
import secrets
import shutil
from pathlib import Path
from typing import Any

import trustme

from tests.cluster.apiserver import VERSION
from tests.cluster.manifests import helm_program
from tests.node import disks
from tests.node.guest import Guest
from tests.node.kubelet import Kubelet
from tests.support import debian, tools
from tests.support.command import Result

# Pods reach the guest's own servers here.
NODE_ADDRESS = "192.168.0.1"
KUBECONFIG = "/etc/kubernetes/admin.json"

_API_ADDRESS = "10.0.0.1"
_POD_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}
# An emulated CPU is slow, so the cluster has only the parts that these tests use.
_CONTROLLERS = (
    *("deployment", "replicaset", "daemonset", "endpoint", "endpointslice", "nodelifecycle"),
    *("serviceaccount", "root-ca-cert-publisher", "persistentvolume-binder"),
)
_UNUSED_APIS = ("autoscaling/v1", "autoscaling/v2", "batch/v1")
_START = f"""
mkdir -p /control /opt/cni && mount -o ro /dev/vdg /control
ln -s /control/cni /opt/cni/bin && ln -s /control/bin/* /usr/local/bin
ip address add {NODE_ADDRESS} dev lo && ip address add {_API_ADDRESS} dev lo
cd /etc/kubernetes
export GOGC=400
start() {{ "$@" > /var/log/$1.log 2>&1 & echo $! >> /run/control-plane.pids; }}
start etcd --data-dir /dev/shm/etcd
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {NODE_ADDRESS} \
    --secure-port 443 --tls-cert-file server.pem --tls-private-key-file server.pem \
    --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.0.0.0/24 \
    --service-account-issuer https://{_API_ADDRESS} --service-account-key-file server.pem \
    --service-account-signing-key-file server.pem --enable-aggregator-routing \
    --enable-priority-and-fairness=false --runtime-config {",".join(f"{api}=false" for api in _UNUSED_APIS)}
until curl -sf --cacert ca.pem https://{_API_ADDRESS}/readyz; do
    kill -0 $! || {{ tail /var/log/kube-apiserver.log; exit 1; }}; sleep 2
done
client="--kubeconfig {KUBECONFIG} --leader-elect=false --secure-port 0"
start kube-controller-manager $client --root-ca-file ca.pem --node-monitor-grace-period 20m \
    --controllers {",".join(_CONTROLLERS)}
start kube-scheduler $client
"""


def disk() -> Path:
    """The disk with the cluster's programs, which the guest takes as /dev/vdg."""
    server = tools.conda(f"kubernetes-server=={VERSION}") / "bin"
    programs = [
        *(server / f"kube-{name}" for name in ("apiserver", "controller-manager", "scheduler")),
        tools.conda(f"kubernetes-client=={VERSION}") / "bin/kubectl",
        tools.conda("etcd==3.4.16") / "bin/etcd",
        helm_program(),
    ]

    def build(directory: Path) -> None:
        with disks.scratch(directory) as root:
            (root / "bin").mkdir()
            for program in programs:
                shutil.copy(program, root / "bin")
            shutil.copytree(debian.unpacked("containernetworking-plugins") / "usr/lib/cni", root / "cni")
            disks.make_disk(directory / "programs.img", "1G", root)

    versions = [program.parents[1].name for program in programs]
    return tools.cached(["node-cluster", *versions], build) / "programs.img"


class Cluster:
    """Starts at once. containerd must be running."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        authority, token = trustme.CA(), secrets.token_hex(16)
        server = {"server": f"https://{_API_ADDRESS}", "certificate-authority": "/etc/kubernetes/ca.pem"}
        kubeconfig = {
            "clusters": [{"name": "guest", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "guest", "context": {"cluster": "guest", "user": "admin"}}],
            "current-context": "guest",
        }
        files = {
            "kubernetes/ca.pem": authority.cert_pem.bytes(),
            "kubernetes/server.pem": authority.issue_cert(
                _API_ADDRESS
            ).private_key_and_cert_chain_pem.bytes(),
            "kubernetes/tokens.csv": f"{token},admin,admin,system:masters\n".encode(),
            "kubernetes/admin.json": json.dumps(kubeconfig).encode(),
            "cni/net.d/pods.conflist": json.dumps(_POD_NETWORK).encode(),
        }
        guest.write_tree("/etc", files)
        guest.sh(_START).ok()
        serves_logs = ("--enable-server", "--anonymous-auth")
        self._kubelet = Kubelet(guest, "--kubeconfig", KUBECONFIG, "--node-ip", NODE_ADDRESS, *serves_logs)
        self.sh("until kubectl get nodes | grep -w Ready; do test $SECONDS -lt 600; sleep 5; done")

    def sh(self, script: str) -> Result:
        """Run a script as the cluster's administrator. If it fails, the error shows the state of the pods."""
        env = {"KUBECONFIG": KUBECONFIG}
        if (result := self._guest.sh(script, env)).code:
            state = "kubectl get pods,events -A; tail -n 15 /var/log/pods/*/*/*.log"
            raise AssertionError(f"{result.stdout}{result.stderr}{self._guest.sh(state, env).stdout}")
        return result

    def apply(self, *objects: dict[str, Any]) -> None:
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self._guest.write_tree("/tmp", {"objects.json": json.dumps(listed).encode()})
        self.sh("kubectl apply --validate=false --filename /tmp/objects.json")

    def log(self, pod: str, container: str, phrase: str) -> str:
        """Return a container's output once it holds the phrase. `pod` is the start of the pod's name."""
        read = f"cut -d ' ' -f 4- /var/log/pods/*_{pod}*/{container}/*.log"
        has_phrase = f"{read} 2> /dev/null | grep '{phrase}' > /dev/null"
        return self.sh(f"until {has_phrase}; do test $SECONDS -lt 400; sleep 3; done; {read}").stdout

    def stop(self) -> None:
        self.sh("kubectl delete deployments,replicasets,daemonsets,pods --all -A --grace-period 1")
        self._kubelet.stop()
        self._guest.sh("kill -KILL $(cat /run/control-plane.pids)").ok()
