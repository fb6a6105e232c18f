"""Real servers that a group depends on. They run beside the tests, in the controller's network namespace."""

import json
import os
import subprocess
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from group import SECRET_MARKER
from lab import PROJECT_ROOT, wait_until

S3_URL = "http://10.77.0.1:8333"
S3_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": S3_URL,
    "AWS_ALLOW_HTTP": True,
    "AWS_ACCESS_KEY_ID": "backup",
    "AWS_SECRET_ACCESS_KEY": f"{SECRET_MARKER} $x \"q\" 'r' \\ `y`",
}
PROMETHEUS_ADDRESS = "127.0.0.1:9090"


def try_request(url: str, method: str = "GET") -> bytes | None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(
            urllib.request.Request(url, method=method), timeout=30
        ) as reply:
            return bytes(reply.read())
    except OSError:
        return None


@contextmanager
def run_server(directory: Path, *command: str | Path) -> Iterator[None]:
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.kill()


@contextmanager
def run_object_store(directory: Path) -> Iterator[None]:
    """Runs SeaweedFS with the bucket `backups`."""
    credentials = {
        "accessKey": S3_ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "secretKey": S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
    }
    identities = [
        {
            "name": "backup",
            "credentials": [credentials],
            "actions": ["Read", "Write", "List"],
        },
        # Only the request that creates the bucket is unsigned.
        {"name": "anonymous", "actions": ["Admin"]},
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    # It creates sockets with fixed names in /tmp.
    script = """
        mount --bind . /tmp && cd /tmp && exec "$KVD_WEED" server -dir=. -ip=10.77.0.1 -master.telemetry=false \
            -master.raftHashicorp -master.electionTimeout=1s -master.volumeSizeLimitMB=64 -volume.max=32 \
            -volume.minFreeSpace=1MiB -s3 -s3.config=s3.json -s3.port.iceberg=0
    """
    with run_server(directory, "unshare", "--mount", "sh", "-c", script):
        wait_until(
            "a bucket", lambda: try_request(f"{S3_URL}/backups", "PUT") is not None
        )
        yield


def list_dashboard_queries() -> list[str]:
    """Returns the panels' queries, with every group and instance selected."""
    queries = []

    def collect_query(value: dict[str, Any]) -> dict[str, Any]:
        if "expr" in value:
            query = value["expr"].replace("$__rate_interval", "5m")
            queries.append(query.replace("$group", ".*").replace("$instance", ".*"))
        return value

    text = (PROJECT_ROOT / "monitoring/dashboard.json").read_text(encoding="utf-8")
    json.loads(text, object_hook=collect_query)
    return queries


def is_cluster_query(query: str) -> bool:
    return "kvd_cluster_" in query or "kvd_shard_" in query


def has_data(query: str) -> bool:
    parameters = urllib.parse.urlencode({"query": query})
    body = try_request(f"http://{PROMETHEUS_ADDRESS}/api/v1/query?{parameters}")
    series = json.loads(body)["data"]["result"] if body else []
    return any(entry["value"][1] != "NaN" for entry in series)


@contextmanager
def run_prometheus(directory: Path, targets: list[str]) -> Iterator[None]:
    config = {
        "global": {"scrape_interval": "3s"},
        "rule_files": [str(PROJECT_ROOT / "monitoring/alerts.yml")],
        "scrape_configs": [
            {"job_name": "kvd", "static_configs": [{"targets": targets}]}
        ],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    with run_server(
        directory,
        Path(os.environ["KVD_PROMTOOL"]).with_name("prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={PROMETHEUS_ADDRESS}",
    ):
        wait_until("every target", lambda: has_data(f"sum(up) == {len(targets)}"))
        yield


def wait_for_data(queries: list[str]) -> None:
    assert queries
    for query in queries:
        wait_until(query, partial(has_data, query))
