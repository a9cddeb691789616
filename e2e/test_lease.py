"""Leader election on a real API server."""

import asyncio

import pytest
from kubernetes.aio import client, config

from relight.controller.kube import ApiError, Kube
from relight.controller.lease import Lease


def test_a_leader_that_cannot_renew_stops_acting_before_another_starts(api_server):
    async def scenario():
        configuration = client.Configuration()
        await config.load_kube_config(str(api_server.kubeconfig), client_configuration=configuration)
        async with client.ApiClient(configuration) as api:
            first, second = (Lease(Kube(api), namespace="default", holder=name) for name in ("first", "second"))
            await first.acquire()
            fenced = Kube(api, may_write=first.held)
            await fenced.create("/api/v1/namespaces/default/configmaps", {"metadata": {"name": "in-time"}})
            # The first never renews.
            await second.acquire()
            assert (first.held(), second.held()) == (False, True)
            with pytest.raises(ApiError, match="does not hold the lease"):
                await fenced.create("/api/v1/namespaces/default/configmaps", {"metadata": {"name": "too-late"}})
            await first.keep()  # returns, as the lease is another's
            await second.release()

    with api_server.network():
        asyncio.run(scenario())
    assert api_server.get("leases", "relight-operator", "default")["spec"]["holderIdentity"] == ""
