"""Tests the Helm chart."""

import base64
import json
import secrets
import tarfile
import tempfile
import tomllib
import unittest
from pathlib import Path

import kubernetes_validate
from cloudcoil.models.prometheus_operator.v1 import PodMonitor, PrometheusRule
from pydantic import BaseModel

from helm import CHART, NAMESPACE, helm, mock_cluster, render
from support import DEPLOY, ROOT, Document, Hosts, documents, fetch, find, wait_for
from test_kubernetes import VERSIONS, build, config_map_files, container

MODELS: dict[str, type[BaseModel]] = {"PodMonitor": PodMonitor, "PrometheusRule": PrometheusRule}
RULES = (DEPLOY / "monitoring/rules.yaml").read_text()
# On Redis, a policy with a phone number loads only if the secret is long enough.
POLICY = """\
domain: shop
attributes: { phone: { type: phone } }
rules: [{ name: phone, key: phone, limits: [{ fixed: 2/day }] }]
"""
OWN_SERVICES = {
    "existingSecret": "mine",
    "store": {"url": "rediss://limiter@cache:6380", "passwordSecret": {"name": "cache", "key": "password"}},
}
EVERY_OPTION: Document = {
    "image": {"repository": "registry.example.com/tidegate", "tag": "1"},
    "imagePullSecrets": [{"name": "registry"}],
    "replicas": None,
    "policy": POLICY,
    "files": {"tor.txt": "192.0.2.1\n"},
    "redis": {"storageClassName": "fast", "nodeSelector": {"disk": "ssd"}, "tolerations": [{"operator": "Exists"}]},
    "env": {"TIDEGATE_WORKERS": None, "TOKEN": {"secretKeyRef": {"name": "twilio", "key": "token"}}},
    "envFrom": [{"secretRef": {"name": "providers"}}],
    "receipts": True,
    "networkPolicy": {"egress": [{"ports": [{"port": 443}]}]},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "extraVolumes": [{"name": "data", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "data", "mountPath": "/etc/tidegate/data"}],
    "initContainers": [{"name": "download", "image": "download"}],
    "extraContainers": [{"name": "refresh", "image": "download"}],
    "podAnnotations": {"team": "platform"},
    "podLabels": {"team": "platform", "app.kubernetes.io/name": "other"},
    "priorityClassName": "high",
    "nodeSelector": {"pool": "edge"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
}


def of_kind(resources: list[Document], kind: str) -> list[Document]:
    return [resource for resource in resources if resource["kind"] == kind]


def install(values: Document | None = None) -> list[Document]:
    with mock_cluster([]) as flags:
        return render(values, *flags)


def upgrade(installed: list[Document], values: Document) -> list[Document]:
    with mock_cluster(installed) as flags:
        return render(values, *flags, "--is-upgrade", "--take-ownership")


def environment(resources: list[Document], name: str) -> dict[str, str]:
    """Returns a container's variables, resolving references to Secrets as the kubelet does."""
    data = {secret["metadata"]["name"]: secret["data"] for secret in of_kind(resources, "Secret")}
    variables = {}
    for each in container(resources, name)["env"]:
        if "value" in each:
            variables[each["name"]] = each["value"]
        elif (ref := each["valueFrom"]["secretKeyRef"])["key"] in data[ref["name"]] or not ref.get("optional"):
            variables[each["name"]] = base64.b64decode(data[ref["name"]][ref["key"]]).decode()
    return variables


def write_policies(hosts: Hosts, resources: list[Document]) -> Path:
    folder = hosts.folder / "policies"
    folder.mkdir(exist_ok=True)
    for file, text in config_map_files(resources, "tidegate-policies").items():
        (folder / file).write_text(text)
    return folder


def start_redis(hosts: Hosts, resources: list[Document]) -> None:
    password = environment(resources, "redis")["PASSWORD"]
    hosts.start_redis([each.replace("$(PASSWORD)", password) for each in container(resources, "redis")["args"]])


def start_tidegate(hosts: Hosts, resources: list[Document], name: str) -> None:
    variables = environment(resources, "tidegate")
    (service,) = find(of_kind(resources, "StatefulSet"), "serviceName")
    variables["TIDEGATE_STORE"] = variables["TIDEGATE_STORE"].replace(f"//{service}:", "//redis:")
    # With the default timeout, a busy machine would look like a Redis outage.
    variables["TIDEGATE_STORE_TIMEOUT"] = "30s"
    hosts.start_tidegate(name, container(resources, "tidegate")["args"], variables, write_policies(hosts, resources))


def decide(hosts: Hosts, name: str) -> str:
    request = json.dumps({"domain": "shop", "attributes": {"phone": "+8613800000000"}}).encode()
    return str(json.loads(fetch(f"http://{hosts.address(name)}:8080/v1/check", request)[1])["decision"])


class Manifests(unittest.TestCase):
    def test_they_pass_the_linter_and_fit_the_schemas(self) -> None:
        for values in {}, OWN_SERVICES, EVERY_OPTION:
            helm("lint", "--strict", "--kube-version", VERSIONS[0], CHART, values=values)
        for resource in *install(), *render(OWN_SERVICES), *render(EVERY_OPTION):
            with self.subTest(kind=resource["kind"]):
                self.assertEqual(resource["metadata"]["namespace"], NAMESPACE)
                if model := MODELS.get(resource["kind"]):
                    model.model_validate(resource, extra="forbid", by_alias=True, by_name=False)
                else:
                    for version in VERSIONS:
                        kubernetes_validate.validate(resource, version, strict=True)

    def test_every_selector_finds_one_workload_among_two_releases(self) -> None:
        resources = [*render(EVERY_OPTION), *render(EVERY_OPTION, release="a." + "b" * 51)]
        pods = [template["metadata"]["labels"] for template in find(resources, "template")]
        for selector in *find(resources, "selector"), *find(resources, "podSelector"):
            wanted = selector.get("matchLabels", selector)
            self.assertEqual(sum(wanted.items() <= labels.items() for labels in pods), 1, wanted)
        for service in of_kind(resources, "Service"):
            self.assertRegex(service["metadata"]["name"], r"^[a-z][a-z0-9-]{0,62}$")

    def test_the_defaults_match_the_central_layout(self) -> None:
        chart, central = render(), build("central")
        self.assertEqual(container(chart, "redis"), container(central, "redis"))
        for field in "startupProbe", "readinessProbe", "livenessProbe", "resources", "securityContext", "volumeMounts":
            self.assertEqual(container(chart, "tidegate")[field], container(central, "tidegate")[field])
        for field in "data", "replicas", "maxUnavailable", "terminationGracePeriodSeconds":
            self.assertCountEqual(find(chart, field), find(central, field))
        ours, theirs = ({each["name"]: each for each in container(r, "tidegate")["env"]} for r in (chart, central))
        self.assertEqual(ours | {"TIDEGATE_STORE": None}, theirs | {"TIDEGATE_STORE": None})

    def test_the_chart_names_this_version(self) -> None:
        version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
        self.assertEqual(container(render(), "tidegate")["image"], f"tidegate:{version}")

    def test_your_own_redis_and_secret_replace_the_charts(self) -> None:
        resources = install(OWN_SERVICES)
        self.assertEqual(of_kind(resources, "Secret") + of_kind(resources, "StatefulSet"), [])
        self.assertEqual([ref["name"] for ref in find(resources, "secretKeyRef")], ["mine"] * 4 + ["cache"])
        self.assertNotIn("TIDEGATE_STORE_PASSWORD", environment(install({"store": {"url": "redis://a"}}), "tidegate"))

    def test_files_arrive_exactly_as_written(self) -> None:
        files = {"list.txt": "  a # b\r\n\r\n{{ c }}\t<é>\n---\n\n", "1": ""}
        policy = "\ufeff" + POLICY.replace("\n", "\r\n")
        resources = install({"policy": policy, "files": files})
        self.assertEqual(config_map_files(resources, "tidegate-policies"), {"policy.yaml": policy, **files})
        self.assertEqual(environment(resources, "tidegate")["TIDEGATE_DEFAULT_DOMAIN"], "shop")

    def test_a_list_comes_from_files_and_a_tag_may_be_a_number(self) -> None:
        policy = "domain: shop\nlists: { tor: { file: ./tor.txt } }"
        resources = render({**OWN_SERVICES, "policy": policy, "files": {"tor.txt": "#"}, "image": {"tag": 20261231}})
        self.assertEqual([image.split(":")[-1] for image in find(resources, "image")], ["20261231"])

    def test_an_empty_list_of_peers_admits_nobody(self) -> None:
        resources = render({**OWN_SERVICES, "networkPolicy": {"clients": [], "admins": []}})
        (policy,) = of_kind(resources, "NetworkPolicy")
        self.assertEqual([policy["spec"]["policyTypes"], policy["spec"]["ingress"]], [["Ingress"], None])

    def test_bad_values_are_refused(self) -> None:
        cases: list[tuple[Document, str]] = [
            ({"replicaCount": 2}, "replicaCount"),
            ({"policy": {"domain": "shop"}}, "policy"),
            ({"files": {"policy.yaml": ""}}, "policy.yaml"),
            ({"files": {"a/b.txt": ""}}, "a/b.txt"),
            ({"files": {"big.txt": "a" * 2**20}}, "1 MiB"),
            ({"policy": "domain: shop\nlists: { tor: { file: tor.txt } }"}, "the list `tor` needs the file tor.txt"),
            ({"store": {"url": "memory"}}, "url"),
            ({"store": {"url": "redis://:password@cache"}}, "set store.passwordSecret"),
            ({"store": {"passwordSecret": {"name": "cache", "key": "password"}}}, "set store.url too"),
            ({"env": {"TIDEGATE_SECRET": "text"}}, "put it in the Secret"),
            ({"disruptionBudget": {"maxUnavailable": 0}}, "maxUnavailable"),
        ]
        for values, message in cases:
            with self.subTest(values), self.assertRaisesRegex(AssertionError, message):
                render(values)

    def test_the_shipped_rules_are_installed_where_the_operator_is(self) -> None:
        operator = "--api-versions=monitoring.coreos.com/v1"
        self.assertEqual([rule["spec"] for rule in of_kind(render({}, operator), "PrometheusRule")], documents(RULES))
        for resources in render(), render({"monitoring": {"enabled": False}}, operator):
            self.assertFalse(MODELS.keys() & {resource["kind"] for resource in resources})
            self.assertEqual(list(find(resources, "prometheus.io/port")), ["6070"])

    def test_the_package_holds_the_rules_themselves(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            helm("package", CHART, "--destination", folder)
            with tarfile.open(next(Path(folder).iterdir())) as package:
                self.assertEqual(package.getmember("tidegate/files/rules.yaml").size, len(RULES.encode()))


class Releases(unittest.TestCase):
    def test_without_a_cluster_no_secret_is_generated_and_every_render_is_the_same(self) -> None:
        self.assertEqual(of_kind(render(), "Secret"), [])
        self.assertEqual(render(), render())

    def test_the_secret_is_generated_once_and_is_not_part_of_the_release(self) -> None:
        first, second = of_kind([*install(), *install()], "Secret")
        self.assertEqual(len({*first["data"].values(), *second["data"].values()}), 8)
        self.assertEqual(first["metadata"]["annotations"], {"helm.sh/hook": "pre-install,pre-upgrade"})
        self.assertEqual(of_kind(upgrade([first], {}), "Secret"), [])

    def test_an_upgrade_that_forgets_the_policy_fails(self) -> None:
        upgrade(install(), {"replicas": 4})
        with self.assertRaisesRegex(AssertionError, "would replace your policy"):
            upgrade(install({"policy": POLICY}), {"replicas": 4})

    def test_tidegate_starts_as_rendered_and_passes_its_probes(self) -> None:
        resources = install({"receipts": True, "env": {"TIDEGATE_MAX_KEYS": 2_000_000}})
        with Hosts() as hosts:
            start_redis(hosts, resources)
            start_tidegate(hosts, resources, "pod")
            tidegate, pod = container(resources, "tidegate"), f"http://{hosts.address('pod')}"
            ports = {port["name"]: port["containerPort"] for port in tidegate["ports"]}
            for probe in find(tidegate, "httpGet"):
                self.assertEqual(fetch(f"{pod}:{ports[probe['port']]}{probe['path']}")[0], 200)
            self.assertEqual(fetch(f"{pod}:{ports['receipts']}/")[0], 403)
            variables = environment(resources, "tidegate")
            tokens = None, variables["TIDEGATE_ADMIN_TOKEN"], variables["TIDEGATE_ADMIN_READ_TOKEN"]
            self.assertEqual([fetch(f"{pod}:6070/v1/status", token=token)[0] for token in tokens], [401, 200, 200])

    def test_counts_survive_a_new_policy_and_a_new_secret(self) -> None:
        resources = install({"policy": POLICY})
        with Hosts() as hosts:
            start_redis(hosts, resources)
            start_tidegate(hosts, resources, "old")
            self.assertEqual([decide(hosts, "old") for _ in range(3)], ["allow", "allow", "reject"])

            upgraded = upgrade(resources, {"policy": POLICY.replace("2/day", "4/day")})
            self.assertEqual(of_kind(upgraded, "Deployment"), of_kind(resources, "Deployment"))
            write_policies(hosts, upgraded)
            wait_for("the reload", lambda: decide(hosts, "old") == "allow")

            (secret,) = of_kind(resources, "Secret")
            new = base64.b64encode(secrets.token_hex(32).encode()).decode()
            secret["data"] |= {"secret": new, "previous-secret": secret["data"]["secret"]}
            hosts.kill("old")
            start_tidegate(hosts, [secret, *upgraded], "new")
            self.assertEqual([decide(hosts, "new") for _ in range(2)], ["allow", "reject"])
