"""Who may say what: an agent to the API server, and a job's pod to the operator."""

import base64
import json
import ssl

import httpx
import pytest
import yaml

from relight.api.signals import GPU_CONDITION, HOST_CONDITION

STRATEGIC = "application/strategic-merge-patch+json"


@pytest.fixture(scope="module")
def as_agent(cluster, relight):
    """Patches a node with the token of n1's agent pod, or with one of its account that is bound to no pod."""

    def credentials(pod):
        config = yaml.safe_load(cluster.kubeconfig_for("relight-agent", relight.namespace, pod=pod).read_text())
        return config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]

    (server, bound_token), (_, plain_token) = credentials(relight.agent("n1")), credentials(None)
    authority = base64.b64decode(server.get("certificate-authority-data", "")).decode()
    context = ssl.create_default_context(cafile=server.get("certificate-authority"), cadata=authority or None)

    def patch(path, body, *, bound=True, **query):
        headers = {"Authorization": f"Bearer {bound_token if bound else plain_token}", "Content-Type": STRATEGIC}
        url = f"{server['server']}/api/v1/nodes/{path}"
        with cluster.network():
            return httpx.patch(url, json=body, params=query, headers=headers, verify=context, trust_env=False)

    def enforced():
        return patch("n2/status", condition(GPU_CONDITION), dryRun="All").status_code == 403

    cluster.wait(enforced, "the API server to load the admission policy")
    return patch


def condition(kind, **fields):
    return {"status": {"conditions": [{"type": kind, "status": "True", **fields}]}}


def test_an_agent_may_write_its_own_nodes_conditions(cluster, as_agent):
    answer = as_agent("n1/status", condition(HOST_CONDITION, status="False", reason="WrittenByTheTest"))
    assert answer.status_code == 200, answer.text
    assert "WrittenByTheTest" in json.dumps(cluster.get("nodes", "n1")["status"]["conditions"])


OWNER = {"apiVersion": "v1", "kind": "Namespace", "name": "gone", "uid": "0"}
REFUSED = {
    "another node's conditions": ("n2/status", condition(GPU_CONDITION), "only to its own node"),
    "the kubelet's condition": ("n1/status", condition("Ready", status="False"), "only Relight's conditions"),
    "a new kind of condition": ("n1/status", condition("GpuBroken"), "only Relight's conditions"),
    "removing a condition": ("n1/status", condition("Ready", **{"$patch": "delete"}), "only Relight's conditions"),
    "an oversized message": ("n1/status", condition(GPU_CONDITION, message="x" * 70_000), "at most 65536"),
    "capacity": ("n1/status", {"status": {"capacity": {"nvidia.com/gpu": "8"}}}, "but conditions"),
    "the boot id": ("n1/status", {"status": {"nodeInfo": {"bootID": "another"}}}, "but conditions"),
    "a label": ("n1/status", {"metadata": {"labels": {"relight.dev/never-quarantine": "true"}}}, "metadata"),
    "the record": ("n1/status", {"metadata": {"annotations": {"relight.dev/record": "{}"}}}, "metadata"),
    "an owner": ("n1/status", {"metadata": {"ownerReferences": [OWNER]}}, "metadata"),
    "a cordon of its own node": ("n1", {"spec": {"unschedulable": True}}, "cannot patch resource"),
    "a cordon of another": ("n2", {"spec": {"unschedulable": True}}, "cannot patch resource"),
}


@pytest.mark.parametrize("what", REFUSED)
def test_an_agent_may_write_nothing_else(as_agent, what):
    path, body, why = REFUSED[what]
    # A dry run passes through admission too, and harms no node if the policy is broken.
    answer = as_agent(path, body, dryRun="All")
    assert answer.status_code == 403
    assert why in answer.json()["message"]


def test_an_agent_cannot_cordon_through_the_status(as_agent):
    answer = as_agent("n1/status", {"spec": {"unschedulable": True}}, dryRun="All")
    assert answer.status_code == 403 or not answer.json()["spec"].get("unschedulable")


def test_a_token_that_names_no_node_may_write_to_none(as_agent):
    answer = as_agent("n1/status", condition(GPU_CONDITION), bound=False, dryRun="All")
    assert "only to its own node" in answer.json()["message"]
