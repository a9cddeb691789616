"""The operator's HTTP port."""

import time
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from relight.controller import metrics
from relight.controller.channel import Channel
from relight.controller.leader import Leader

PORT = 8080


async def serve(leader: Leader, channel: Channel, host: str | None, port: int) -> None:
    class Ours(Collector):
        def collect(self) -> Iterator[Metric]:
            return metrics.families(leader, channel, time.time())

    registry = CollectorRegistry()
    registry.register(Ours())
    ProcessCollector(registry=registry)

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")  # a standby is ready too, or a rollout would wait for ever

    app = web.Application()
    app.add_routes([web.get("/metrics", scrape), web.get("/healthz", alive), web.get("/readyz", alive)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
