"""Reads the files in deploy/."""

import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


class Service(NamedTuple):
    """A long-running command, and the seconds between its SIGTERM and its SIGKILL."""

    command: list[str]
    grace_period: int


def instructions(dockerfile, keyword):
    """Return the arguments of each instruction of one kind, in order."""
    text = (DEPLOY / dockerfile).read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)", text, re.M)


def entrypoint(dockerfile):
    return json.loads(instructions(dockerfile, "ENTRYPOINT")[-1])


def compose_services(**variables):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]

    def interpolated(word):
        return re.sub(r"\$\{(\w+):-(.*?)}", lambda x: variables.get(x[1], x[2]), word)

    return {
        name: Service(list(map(interpolated, x["command"])), int(x["stop_grace_period"][:-1]))
        for name, x in services.items()
    }


def kubernetes_objects(*kinds):
    files = sorted(DEPLOY.glob("kubernetes/*/*.yaml"))
    objects = (x for file in files for x in yaml.safe_load_all(file.read_text()))
    return {x["metadata"]["name"]: x for x in objects if x["kind"] in kinds}


def kubernetes_services(model):
    services = {}
    for name, workload in kubernetes_objects("StatefulSet", "Deployment").items():
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
        command = [x.replace("$(MODEL)", model) for x in container["args"]]
        services[name] = Service(command, pod["terminationGracePeriodSeconds"] - int(pause))
    return services


def systemd_services():
    """Return the units as they run with no environment file, and as the instance `chat`."""
    services = {}
    for file in DEPLOY.glob("systemd/*.service"):
        keys = dict(re.findall(r"^(\w+)=(.*)", file.read_text(), re.M))
        command = shlex.split(re.sub(r"\$\w+", "", keys["ExecStart"]).replace("%i", "chat"))
        services[file.stem] = Service(command, int(keys["TimeoutStopSec"]))
    return services
