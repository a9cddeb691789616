"""Fixtures of the cluster tests. A cluster that is already up is used and left up; otherwise a run has its own."""

import re
import secrets
import shutil

import pytest

from e2e.cluster import Release, running

_FAILED = pytest.StashKey[bool]()


@pytest.fixture(scope="session")
def cluster():
    """Four nodes, n1 to n4, with one pretend GPU each."""
    with running(4) as cluster:
        cluster.restore()
        yield cluster


@pytest.fixture(scope="module")
def api_server():
    """A second cluster with no kubelets and no scheduler, for simulated nodes."""
    with running(0, name=f"api-{secrets.token_hex(3)}") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def relight(cluster):
    """The chart, installed. A test that installs other values calls `relight.install()` when it is done."""
    release = Release(cluster)
    release.install()
    release.reset_nodes()
    return release


@pytest.fixture
def namespace(request, cluster):
    """The name of a new namespace. Afterwards its pods and files are gone, and every fault is undone."""
    words = re.sub("[^a-z0-9]+", "-", request.node.name.lower().removeprefix("test_"))
    name = f"{words[:24].strip('-')}-{secrets.token_hex(2)}"
    cluster.create_namespace(name)
    yield name

    cluster.start_api_server()
    if request.node.stash.get(_FAILED, False):
        print(cluster.kubectl("get", "nodes"), cluster.describe(name), cluster.describe(Release.namespace), sep="\n")
    cluster.remove_namespace(name)
    for directory in (cluster.shared_dir, *map(cluster.local_dir, cluster.nodes)):
        for entry in directory.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    if "relight" in request.fixturenames:
        Release(cluster).reset_nodes()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[_FAILED] = item.stash.get(_FAILED, False) or report.failed
    return report
