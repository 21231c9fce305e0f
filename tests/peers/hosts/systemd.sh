#!/bin/sh
# Boots systemd as PID 1 of namespaces of its own, from a folder with the host's few files: etc/, bin/, opt/,
# state/ and units/. It shares the test's network, to reach MinIO on loopback.
set -eu
hostname "boot-$(cat /proc/sys/kernel/random/uuid)"
mount -t tmpfs tmpfs /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /var/tmp
# The test's folder is in /tmp, which the units must not depend on.
mount --bind state /var/lib
mount --bind bin /usr/local/bin
mount --bind opt /opt
mount --bind etc /etc

for target in sysinit basic multi-user network-online shutdown; do
    printf '[Unit]\nDefaultDependencies=no\n' >units/$target.target
done
printf '[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\nSuccessAction=exit-force\n[Service]\nExecStart=/bin/true\n' >units/off.service
mkdir -p no-generators
exec env container=test SYSTEMD_UNIT_PATH="$PWD/units" SYSTEMD_GENERATOR_PATH="$PWD/no-generators" \
    SYSTEMD_ENVIRONMENT_GENERATOR_PATH="$PWD/no-generators" /lib/systemd/systemd --system --unit multi-user.target --log-target null
