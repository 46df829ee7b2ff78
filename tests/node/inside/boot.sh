# The guest's boot, in place of systemd. It ends by serving the host's calls.
set -e
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8

mountpoint -q /proc || mount -t proc proc /proc
mountpoint -q /sys || mount -t sysfs sysfs /sys
mkdir -p /dev/shm /run/lock /store /data /slow
mount -t tmpfs tmpfs /dev/shm
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo "+cpu +memory +pids" > /sys/fs/cgroup/cgroup.subtree_control
mount --make-rshared /
modprobe -a virtio_console virtio_rng overlay fuse loop

echo node > /proc/sys/kernel/hostname
echo "127.0.0.1 localhost node" > /etc/hosts
: > /etc/resolv.conf
ip link set lo up

mount /dev/vdc /store
# Nothing reaches this disk for ten minutes unless it is synced, so a power cut finds each missing sync.
mount -o commit=600 /dev/vdd /data
mount /dev/vde /slow

PYTHONPATH=/checkout exec /opt/venv/bin/python -c "from tests.node.inside.agent import serve; serve()"
