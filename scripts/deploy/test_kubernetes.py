"""Tests the Kustomize manifests, and the files that they embed."""

import secrets
import sys
import unittest
from collections.abc import Callable

import kubernetes_validate

from support import (
    DEPLOY,
    TIDEGATE,
    Document,
    Hosts,
    documents,
    fetch,
    find,
    image_arguments,
    run,
    run_with_file,
    validate_envoy,
    wait_for,
)

# 1.30 is the oldest version with sidecar containers and the `sleep` hook by default. 1.37 is the newest with a schema.
VERSIONS = ("1.30", "1.37")
SECRET = secrets.token_hex(32)


def build(name: str) -> list[Document]:
    return documents(run("kustomize", "build", DEPLOY / "kubernetes" / name))


def container(resources: list[Document], name: str) -> Document:
    groups = [*find(resources, "containers"), *find(resources, "initContainers")]
    found: list[Document] = [each for group in groups for each in group if each["name"] == name]
    return found[0]


def config_map_files(resources: list[Document], name: str) -> dict[str, str]:
    (files,) = (r["data"] for r in resources if r["kind"] == "ConfigMap" and r["metadata"]["name"].startswith(name))
    return dict(files)


def variables(container: Document) -> dict[str, str]:
    # Tidegate refuses a read token that equals the admin token.
    own_secrets = {"TIDEGATE_ADMIN_READ_TOKEN": secrets.token_hex(32)}
    return {each["name"]: each.get("value", own_secrets.get(each["name"], SECRET)) for each in container["env"]}


def start(hosts: Hosts, resources: list[Document], edit_policy: Callable[[str], str] = str) -> None:
    """Runs Redis and Tidegate with their containers' arguments and variables."""
    hosts.start_redis([each.replace("$(PASSWORD)", SECRET) for each in container(resources, "redis")["args"]])
    policies = hosts.folder / "policies"
    policies.mkdir()
    for file, text in config_map_files(resources, "tidegate-policies").items():
        (policies / file).write_text(edit_policy(text))
    tidegate = container(resources, "tidegate")
    hosts.start_tidegate("tidegate", tidegate.get("args", image_arguments()), variables(tidegate), policies)


class Kubernetes(unittest.TestCase):
    def setUp(self) -> None:
        self.builds = {name: build(name) for name in ("central", "sidecar")}

    def test_the_manifests_fit_the_schemas(self) -> None:
        for name, resources in self.builds.items():
            for resource in resources:
                for version in VERSIONS:
                    with self.subTest(name, kind=resource["kind"], version=version):
                        kubernetes_validate.validate(resource, version, strict=True)

    def test_every_selector_finds_a_pod(self) -> None:
        for resources in self.builds.values():
            pods = [template["metadata"]["labels"] for template in find(resources, "template")]
            for selector in (*find(resources, "selector"), *find(resources, "podSelector")):
                wanted = selector.get("matchLabels", selector)
                self.assertTrue(any(wanted.items() <= labels.items() for labels in pods), wanted)

    def test_the_embedded_files_are_valid(self) -> None:
        for resources in self.builds.values():
            for policy in config_map_files(resources, "tidegate-policies").values():
                run_with_file(policy, TIDEGATE, "validate")
        validate_envoy(config_map_files(self.builds["sidecar"], "envoy")["envoy.yaml"])

    def test_tidegate_starts_as_configured_and_passes_its_probes(self) -> None:
        for name, resources in self.builds.items():
            with self.subTest(name), Hosts() as hosts:
                start(hosts, resources)
                tidegate = container(resources, "tidegate")
                ports = {port["name"]: port["containerPort"] for port in tidegate["ports"]}
                for probe in find(tidegate, "httpGet"):
                    port = ports.get(probe["port"], probe["port"])
                    self.assertEqual(fetch(f"http://{hosts.address('tidegate')}:{port}{probe['path']}")[0], 200)

    def test_the_secret_is_required_and_the_previous_one_is_not(self) -> None:
        for resources in self.builds.values():
            sources = {each["name"]: each.get("valueFrom") for each in container(resources, "tidegate")["env"]}
            self.assertEqual(sources["TIDEGATE_SECRET"], {"secretKeyRef": {"name": "tidegate", "key": "secret"}})
            self.assertTrue(sources["TIDEGATE_PREVIOUS_SECRET"]["secretKeyRef"]["optional"])
            self.assertNotIn("Secret", [resource["kind"] for resource in resources])

    def test_the_sidecars_limit_an_application_and_not_its_probe(self) -> None:
        resources = self.builds["sidecar"]
        with Hosts() as hosts:
            # A bucket that refills during the test would blur the count.
            start(hosts, resources, lambda policy: policy.replace("rate: 50/s, burst: 100", "sliding: 3/minute"))
            site = hosts.folder / "site"
            site.mkdir()
            (site / "health").touch()
            app = hosts.address("app")
            hosts.start("app", sys.executable, "-m", "http.server", "--bind", app, "--directory", site, "9000")
            wait_for("the application", lambda: fetch(f"http://{app}:9000/")[0])

            config = config_map_files(resources, "envoy")["envoy.yaml"]
            for name, port in ("app", 9000), ("tidegate", 8081):
                config = config.replace(f"127.0.0.1, port_value: {port}", f"{hosts.address(name)}, port_value: {port}")
            hosts.start_envoy(config)
            envoy = f"http://{hosts.address('envoy')}"
            probe = container(resources, "app")["readinessProbe"]["httpGet"]
            health = f"{envoy}:{probe['port']}{probe['path']}"
            wait_for("the probe", lambda: fetch(health)[0] == 200)

            self.assertEqual([fetch(f"{envoy}:10000/")[0] for _ in range(4)], [200] * 3 + [429])
            self.assertEqual(fetch(health)[0], 200)
            self.assertEqual(fetch(f"{envoy}:{probe['port']}/")[0], 404)
