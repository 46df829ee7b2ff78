"""NFS, SMB and FUSE volumes on a real kernel. Two mounts of one share stand for two nodes."""

import contextlib
import secrets
import signal
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest

from tests.node import store
from tests.node.guest import Guest
from tests.node.inside import volumes
from tests.support.background import Background, become, expire_after
from tests.support.command import MANIFEST, Exit

SERVERS = """
modprobe -a nfsd nfs nfsv3 nfsv4 cifs
mkdir -p /data/shared/{nfs,squashed,smb,rclone} /run/rpcbind /run/samba
chmod 777 /data/shared/*
mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
pgrep -x rpcbind || rpcbind
exportfs -o rw,no_subtree_check,no_root_squash,fsid=11 127.0.0.1:/data/shared/nfs
exportfs -o rw,no_subtree_check,all_squash,fsid=12 127.0.0.1:/data/shared/squashed
pgrep -x rpc.mountd || rpc.mountd
rpc.nfsd --grace-time 10 --lease-time 10 4
cat > /etc/samba/shared.conf <<END
[global]
map to guest = Bad User
interfaces = lo
bind interfaces only = yes
load printers = no
disable spoolss = yes
smb ports = 445
[share]
path = /data/shared/smb
guest ok = yes
read only = no
strict rename = yes
force create mode = 0666
force directory mode = 0777
END
smbd --daemon --configfile /etc/samba/shared.conf
until (: < /dev/tcp/127.0.0.1/445) 2> /dev/null; do sleep 0.5; done
"""
AZURE_FILES = "vers=3.0,dir_mode=0777,file_mode=0777,uid=0,gid=0,mfsymlinks,cache=strict,actimeo=30"
SMB = f"mount -t cifs //127.0.0.1/share $at -o guest,nosharesock,{AZURE_FILES}"
NFS = "mount -t nfs 127.0.0.1:/data/shared/nfs $at -o nosharecache"
RCLONE = "rclone mount /data/shared/rclone $at --daemon --config /dev/null --cache-dir /tmp/rclone"
MOUNTS = {
    "nfs": f"{NFS},vers=4.2",
    "nfs-nolock": f"{NFS},vers=3,nolock",
    "nfs-all-squash": "mount -t nfs 127.0.0.1:/data/shared/squashed $at -o vers=4.2",
    "smb": SMB,
    "smb-nobrl": f"{SMB},nobrl",
    "rclone": RCLONE,
    "rclone-cached": f"{RCLONE} --vfs-cache-mode writes",
}
VERSIONS = [
    {"top": b"1", "sub/a.txt": b"same", "sub/b.txt": b"1", "gone/1/w": b"1"},
    {"top": b"22", "sub/a.txt": b"same", "sub/b.txt": b"22", "gone/1/w": b"22"},
    {"top": b"333", "sub/a.txt": b"same", "sub/b.txt": b"333", "added/1/w": b"333"},
]
SHORT_EXPIRY = partial(expire_after, 4)


class Remote:
    """An object in the guest, whose methods are called from here."""

    def __init__(self, guest: Guest, number: int) -> None:
        self._use = partial(guest.call, volumes.use, number)

    def __getattr__(self, name: str) -> Any:
        return partial(self._use, name)


class Cluster:
    def __init__(self, guest: Guest, stack: contextlib.ExitStack) -> None:
        self._guest, self._stack = guest, stack
        self._name = secrets.token_hex(4)

    def dest(self, kind: str, node: str = "a") -> str:
        """This test's directory on a share, as one node sees it."""
        self._guest.once(SERVERS)
        self._guest.once(f"at=/mnt/shared/{kind}-{node}; mkdir -p $at; {MOUNTS[kind]}")
        return f"/mnt/shared/{kind}-{node}/{self._name}/models"

    def source(self, files: dict[str, bytes]) -> str:
        return self._guest.write_tree(f"/tmp/source-{secrets.token_hex(4)}", files)

    def create(self, kind: type, *arguments: object, **options: object) -> Remote:
        remote = Remote(self._guest, self._guest.call(volumes.create, kind, *arguments, **options))
        self._stack.callback(remote.close)
        return remote

    def start(self, *arguments: object, **options: object) -> Remote:
        return self.create(Background, *arguments, **options)

    def hold(self, source: str, dest: str, **options: object) -> Remote:
        """A run that has its turn, and waits for a marker in its source."""
        running = self.start(source, dest, "--wait=600", "--wait-marker=READY", **options)
        running.wait_for("READY")
        return running

    def names(self, directory: str) -> list[str]:
        return self._guest.sh(f"ls -A {directory}").ok().stdout.split()


@pytest.fixture
def cluster(guest: Guest) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        yield Cluster(guest, stack)


@pytest.mark.parametrize("kind", ["nfs", "nfs-nolock", "smb", "smb-nobrl"])
def test_replicas_on_two_nodes_take_turns(guest: Guest, cluster: Cluster, kind: str) -> None:
    here, there = cluster.dest(kind), cluster.dest(kind, "b")
    source = cluster.source(VERSIONS[0])
    first = cluster.hold(source, here, before=[SHORT_EXPIRY])
    second = cluster.start(cluster.source(VERSIONS[2]), there, before=[SHORT_EXPIRY])

    second.wait_for("waiting for")
    guest.sh(f"sleep 5; touch {source}/READY").ok()

    first.wait().ok()
    assert "silent" not in second.wait().ok().output
    assert guest.tree(there) == VERSIONS[2]


@pytest.mark.parametrize("kind", ["nfs", "nfs-nolock", "smb", "smb-nobrl"])
def test_the_mutex_passes_between_two_nodes_many_times(guest: Guest, cluster: Cluster, kind: str) -> None:
    """A release races with the other node's polls, whose client may show a file that is gone."""
    here, there = cluster.dest(kind), cluster.dest(kind, "b")
    program = "import sys; from tests.node.inside.volumes import *; print(take_turns(sys.argv[1], 20))"
    python = f"PYTHONPATH=/checkout timeout 120 /opt/venv/bin/python -c '{program}'"

    script = f"rm -rf /tmp/holder; mkdir -p {here}; {python} {here} & {python} {there}; wait $!"

    assert sum(map(int, guest.sh(script).ok().stdout.split())) > 10


@pytest.mark.parametrize(
    ("kind", "node", "at_once"),
    [("nfs", "b", True), ("smb", "b", True), ("nfs-nolock", "a", True), ("nfs-nolock", "b", False)],
)
def test_a_killed_holder_is_outlived(guest: Guest, cluster: Cluster, kind, node, at_once) -> None:
    source, there = cluster.source(VERSIONS[0]), cluster.dest(kind, node)
    first = cluster.hold(source, cluster.dest(kind))
    first.send(signal.SIGKILL)
    first.wait()

    result = cluster.start(source, there, before=[SHORT_EXPIRY]).wait().ok()

    assert ("silent" not in result.output) == at_once, result.output
    assert cluster.names(there) == [MANIFEST, "gone", "sub", "top"]


@pytest.mark.parametrize("kind", ["nfs-nolock", "smb-nobrl"])
def test_a_holder_that_lost_its_turn_does_not_publish(guest: Guest, cluster: Cluster, kind: str) -> None:
    source, there = cluster.source(VERSIONS[0]), cluster.dest(kind, "b")
    first = cluster.hold(source, cluster.dest(kind))
    first.send(signal.SIGSTOP)

    cluster.start(cluster.source(VERSIONS[2]), there, before=[SHORT_EXPIRY]).wait().ok("silent")
    guest.sh(f"touch {source}/READY").ok()
    first.send(signal.SIGCONT)

    first.wait().fails(Exit.BAD_DESTINATION, "lost its lease")
    assert guest.published(there) == VERSIONS[2]


@pytest.mark.parametrize("live", [False, True], ids=["download", "watch"])
@pytest.mark.parametrize(("kind", "node"), [("nfs", "a"), ("smb", "a"), ("smb", "b")])
def test_updates_go_on_while_a_server_holds_files_open(guest, cluster, kind, node, live) -> None:
    dest, served = cluster.dest(kind), cluster.dest(kind, node)
    guest.forked(cluster.source(VERSIONS[0]), dest, live=live).ok()
    held = ["top", "sub/b.txt", "gone/1/w", MANIFEST]
    reader = cluster.create(volumes.Reader, *(f"{served}/{path}" for path in held))
    polled = ["sub/a.txt", *(["sub/b.txt", "top"] if kind == "nfs" else [])]
    poller = cluster.create(volumes.Poller, *(f"{served}/{path}" for path in polled))

    for version, directories in ((VERSIONS[1], ["gone", "sub"]), (VERSIONS[2], ["added", "sub"])):
        assert "WARN" not in guest.forked(cluster.source(version), dest, live=live).ok().output.upper()
        assert guest.call(volumes.directories, dest) == directories

    assert poller.close() == set()
    assert reader.read()[:3] == [b"1"] * 3
    reader.close()
    guest.forked(cluster.source(VERSIONS[2]), dest, live=live).ok()
    assert guest.tree(dest) == VERSIONS[2]
    assert (cluster.names(f"{dest}/.."), cluster.names(f"{dest}/added")) == (["models"], ["1"])


@pytest.mark.parametrize("kind", ["nfs-all-squash", "smb"])
def test_watch_works_where_the_volume_chooses_the_owner(guest: Guest, cluster: Cluster, kind: str) -> None:
    dest = cluster.dest(kind)

    for version in VERSIONS[1:]:
        cluster.start(cluster.source(version), dest, live=True, before=[partial(become, 1000)]).wait().ok()

        assert (guest.tree(dest), cluster.names(f"{dest}/..")) == (version, ["models"])


@pytest.mark.parametrize("kind", ["nfs-nolock", "smb"])
def test_two_nodes_share_a_cache(guest: Guest, cluster: Cluster, kind: str) -> None:
    uri = guest.upload(VERSIONS[0])
    caches = {f"/tmp/pod-{secrets.token_hex(4)}": cluster.dest(kind, node) for node in "ab"}

    runs = [cluster.start(uri, pod, "--cache", cache, env=store.ENV) for pod, cache in caches.items()]

    for result in [running.wait().ok() for running in runs]:
        assert "cannot be written" not in result.output, result.output
    for pod, cache in caches.items():
        assert guest.tree(pod) == VERSIONS[0]
        guest.forked(uri, f"{pod}-later", "--cache", cache, env=store.ENV).ok("supplied 4 files")


def test_an_rclone_mount_needs_its_cache(guest: Guest, cluster: Cluster) -> None:
    source, bare = cluster.source(VERSIONS[0]), cluster.dest("rclone")

    result = guest.forked(source, bare).fails(Exit.BAD_DESTINATION, "--vfs-cache-mode writes")

    assert ("fsGroup" not in result.output, cluster.names(bare)) == (True, [])
    for version in VERSIONS[1:]:
        guest.forked(cluster.source(version), dest := cluster.dest("rclone-cached")).ok()
        assert guest.tree(dest) == version
