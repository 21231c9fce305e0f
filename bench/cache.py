"""What an HTTP cache changes for a fleet behind one link: the bytes that leave the bucket, and the time until all have them."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from link import MB
from results import Row
from rig import Rig, free_port
from scenarios import await_step, job
from workloads import Workload

TEMPLATE = Path(__file__).parent.parent / "k8s/cache/nginx.conf.template"
FOLLOWERS = 16


@contextlib.contextmanager
def nginx(rig: Rig, link: str) -> Iterator[str]:
    """The shipped configuration, on the followers' side of the link."""
    home, port = rig.folder(), free_port()
    values = {
        "CACHE_DIR": str(home),
        "CACHE_SIZE": "10g",
        "LISTEN": f"127.0.0.1:{port}",
        "NGINX_LOCAL_RESOLVERS": "127.0.0.1",
        "STORE": rig.environment(link)["AWS_ENDPOINT_URL"],
    }
    site = TEMPLATE.read_text()
    for name, value in values.items():
        site = site.replace(f"${{{name}}}", value)
    paths = "".join(f"{kind}_temp_path {home};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    start = f"user root; daemon off; master_process off; pid {home}/pid; events {{ worker_connections 4096; }}"
    (home / "nginx.conf").write_text(f"{start} http {{ access_log off; sendfile on; {paths}\n{site} }}")
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", home / "nginx.conf"]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def cache(rig: Rig, scale: float) -> Iterator[Row]:
    workload, link = Workload(8, 16 * MB).scaled(scale), rig.links["s3"]
    with nginx(rig, "s3") as address:
        for tool, flags in ("ckpt-sync", []), ("ckpt-sync --cache", ["--cache", address]):
            with job(rig, FOLLOWERS, "s3", follower_flags=flags) as (trainer, _, workers, _):
                workload.write(trainer, 2)
                os.sync()
                link.take()
                started = time.monotonic()
                workload.seal(trainer, 2)
                await_step(workers, 2)
                figures = {"wall_seconds": time.monotonic() - started, "copies": link.take().down / workload.size}
                for worker in workers:
                    workload.check(trainer, worker, 2)
            yield Row("cache", f"save to install, {workload.size / MB:g} MB, {FOLLOWERS} following", tool, figures)
