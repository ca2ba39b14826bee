"""The Compose demo's processes, run on loopback."""

import json
import shutil

from support import DEPLOY, Hosts, fetch, image_arguments, run, wait_for

FOLDER = DEPLOY / "compose"
INSTANCES = ("tidegate-1", "tidegate-2")


class Demo(Hosts):
    def up(self) -> None:
        project = run("compose-cli", "--file", FOLDER / "compose.yaml", "config", "--format=json")
        services = json.loads(project)["services"]
        self.policies = shutil.copytree(FOLDER / "policies", self.folder / "policies")
        self.token = services[INSTANCES[0]]["environment"]["TIDEGATE_ADMIN_TOKEN"]

        self.start_redis(services["redis"]["command"])
        config = (FOLDER / "envoy.yaml").read_text()
        for name in INSTANCES:
            self.start_tidegate(name, image_arguments(), services[name]["environment"], self.policies)
            config = config.replace(f"address: {name},", f"address: {self.address(name)},")
        self.start_envoy(config)
        wait_for("Envoy's first answer", lambda: self.get("/"))

    def get(self, path: str) -> int:
        return fetch(f"http://{self.address('envoy')}:10000{path}")[0]
