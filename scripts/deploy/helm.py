"""Renders the Helm chart, either without a cluster or against a mock of the Kubernetes API."""

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support import DEPLOY, Document, documents

CHART = DEPLOY / "helm/tidegate"
NAMESPACE = "limits"
KINDS = {
    "v1": {"secrets": "Secret", "configmaps": "ConfigMap", "services": "Service"},
    "apps/v1": {"deployments": "Deployment", "statefulsets": "StatefulSet"},
    "policy/v1": {"poddisruptionbudgets": "PodDisruptionBudget"},
    "networking.k8s.io/v1": {"networkpolicies": "NetworkPolicy"},
}


def helm(*arguments: str | Path, values: Document | None = None) -> str:
    """Runs Helm in an empty home folder, so that it cannot find the developer's clusters."""
    with tempfile.TemporaryDirectory() as home:
        command = ["helm", *arguments, *(["--values", "-"] if values else [])]
        environment = {"PATH": os.environ["PATH"], "HOME": home}
        done = subprocess.run(command, input=json.dumps(values), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise AssertionError(f"helm failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def render(values: Document | None = None, *flags: str, release: str = "tidegate") -> list[Document]:
    text = helm("template", release, CHART, "--namespace", NAMESPACE, *flags, values=values)
    return [resource for resource in documents(text) if resource]


def api_responses(resources: list[Document]) -> dict[str, Document]:
    """Returns, by path, what the API of a cluster with these resources answers."""
    groups = [{"name": each.split("/")[0], "versions": [{"groupVersion": each, "version": "v1"}]} for each in KINDS]
    responses: dict[str, Document] = {
        "/version": {"major": "1", "minor": "30", "gitVersion": "v1.30.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": groups[1:]},
    }
    for version, kinds in KINDS.items():
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        listed = [{"name": plural, "kind": kind, "namespaced": True} for plural, kind in kinds.items()]
        responses[root] = {"groupVersion": version, "resources": listed}
        for plural, kind in kinds.items():
            path, items = f"{root}/namespaces/{NAMESPACE}/{plural}", [r for r in resources if r["kind"] == kind]
            responses[path] = {"apiVersion": version, "kind": f"{kind}List", "items": items}
            responses |= {f"{path}/{item['metadata']['name']}": item for item in items}
    return responses


@contextmanager
def mock_cluster(resources: list[Document]) -> Iterator[list[str]]:
    """Serves the resources on loopback, and yields the flags that make `render` look them up."""
    responses = api_responses(resources)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            response = responses.get(self.path.partition("?")[0])
            self.send_response(200 if response else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response).encode() if response else b"")

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            yield [f"--kube-apiserver={url}", "--dry-run=server", "--disable-openapi-validation"]
        finally:
            server.shutdown()
