import pytest

from tests.admission.admitting import Node


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path, {})


@pytest.fixture
def node_with_store(tmp_path, bucket):
    return Node(tmp_path, bucket.env())
