"""A hundred simulated nodes. benchmarks/scale.py runs 1,250."""

import asyncio

from e2e.fleet import operating


def test_api_writes_follow_faults_and_not_steps_or_heartbeats(api_server):
    async def scenario(fleet):
        await fleet.start(nodes=100, jobs=2)
        await fleet.wait(lambda: len(api_server.list("events", "default")) >= 2, "the last events")
        before = fleet.writes()
        await asyncio.sleep(4)  # 400 heartbeats
        assert fleet.writes() == before
        await fleet.crash("job0")
        statuses = await fleet.wait_until_training()
        assert [each["totals"]["incidents"] for each in statuses] == [1, 0]
        assert fleet.writes() - before <= 8

    with operating(api_server) as fleet:
        asyncio.run(scenario(fleet))
