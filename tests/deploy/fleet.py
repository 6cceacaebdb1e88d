"""Real Prometheus and real vllm-router, set up as the project's files and manual say."""

import re
import shlex
import shutil
import time
from contextlib import contextmanager

import httpx

from tests.deploy.programs import ROOT, eventually, program, server
from tests.support.real_engine import free_port


class Prometheus:
    def __init__(self, client):
        self._client = client

    def get(self, path, **params):
        reply = self._client.get(f"/api/v1/{path}", params=params).json()
        assert reply["status"] == "success" and not reply.get("warnings"), reply
        return reply["data"]

    def values(self, query, by=None, **params):
        """The value of each series, under its label `by`."""
        series = self.get("query", query=query, **params)["result"]
        values = {each["metric"].get(by): float(each["value"][1]) for each in series}
        assert len(values) == len(series)
        return values

    def wait_for_scrapes(self, count, targets):
        """Returns a time by which each of this many targets has been scraped `count` more times."""
        for _ in range(count):
            query = f"count(timestamp(up) > {time.time()} and up == 1) >= {targets}"
            eventually(lambda query=query: self.values(query), "a scrape")
        return time.time()

    def wait_for_rules(self, group):
        """Returns once a whole evaluation of this group has begun and ended."""

        def evaluated_at():
            groups = self.get("rules")["groups"]
            return next(each["lastEvaluation"] for each in groups if each["name"] == group)

        for _ in range(2):
            before = evaluated_at()
            eventually(lambda before=before: evaluated_at() != before, "the rules")


@contextmanager
def running_prometheus(folder, proxies, *, hurried=False):
    """The config that Compose mounts, with these proxies. A hurried one waits a second at most."""
    config = shutil.copytree(ROOT / "deploy/prometheus", folder) / "prometheus.yml"
    (entry,) = re.findall(r" +- {targets.*\n", text := config.read_text())
    entries = (
        entry.replace("proxy:8000", instance(proxy)).replace(
            "proxy:8092", proxy.metrics_url.split("/")[2]
        )
        for proxy in proxies
    )
    config.write_text(text.replace(entry, "".join(entries)))
    for file in (config, folder / "rules.yml") if hurried else ():
        file.write_text(re.sub(r"(_interval| for): \d+[sm]\n", r"\1: 1s\n", file.read_text()))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--config.file={config}", f"--web.listen-address={address}"]
    command.append(f"--storage.tsdb.path={folder / 'data'}")
    with (
        server(command, f"http://{address}/-/ready", folder / "log"),
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):
        yield Prometheus(client)


def instance(proxy):
    return proxy.url.removeprefix("http://")


@contextmanager
def running_router(folder, proxies):
    manual = (ROOT / "docs/scaling.md").read_text().replace("\\\n", "")
    (recipe,) = re.findall(r"^vllm-router --.*", manual, re.M)
    ports = {"8000": free_port(), "29000": free_port()}
    ports |= {"8001": proxies[0].port, "8002": proxies[1].port}
    recipe = re.sub(r"\b(?:800[012]|29000)\b", lambda port: str(ports[port[0]]), recipe)
    name, *flags = shlex.split(recipe)
    url = f"http://127.0.0.1:{ports['8000']}"
    with server([program(name), *flags], f"{url}/health", folder / "router.log"):
        yield url
