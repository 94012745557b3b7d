"""Real launchers and frameworks, each inside network namespaces from which nothing can be reached."""

import os
import sys

import pytest

from tests.cluster import cluster_of


@pytest.fixture
def cluster(jobs, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    with cluster_of(jobs, 2) as built:
        yield built
