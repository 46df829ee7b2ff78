"""Advice in the webhook's refusal of a pod works when it is followed."""

import pytest

from tests.admission.admitting import MODELS, Refused, admit, claim, mount

URI = {"uri": "s3://models/chat"}


def pod(annotations: dict[str, str | None]) -> dict:
    given = {f"storage-initializer/{name}": value for name, value in (URI | annotations).items() if value}
    metadata = {"name": "chat", "namespace": "models", "labels": {}, "annotations": given}
    made = {"metadata": metadata, "spec": {"containers": [{"name": "server", "image": "acme/server"}]}}
    mount(made, "/config", "config", {"configMap": {"name": "config"}})
    return mount(made, "/scratch", "scratch", {"emptyDir": {}})


@pytest.mark.parametrize(
    ("advice", "broken", "followed"),
    [
        ("write it as in s3://models/chat", {"uri": "models chat"}, URI),
        ("write it as pvc://CLAIM/PATH", {"uri": "pvc:///chat"}, {"uri": "pvc://models/chat"}),
        ("give a name from the pod's `volumes`", {"volume": "disk"}, {"volume": "scratch"}),
        ("to an emptyDir", {"volume": "config"}, {"volume": "scratch"}),
        ("give the name alone", {"secret": "models/s3"}, {"secret": "s3"}),
        ("set it to one of server", {"container": "main"}, {"container": "server"}),
        (
            "name it storage-initializer/expect-digest",
            {"expected-digest": "0" * 64},
            {"expect-digest": "0" * 64},
        ),
    ],
)
def test_advice_on_an_annotation(advice: str, broken: dict, followed: dict) -> None:
    with pytest.raises(Refused) as refused:
        admit(pod(broken))

    assert advice in str(refused.value)
    assert admit(pod(followed)).names == ["storage-initializer"]


def test_advice_on_a_volume_that_is_in_the_way() -> None:
    with pytest.raises(Refused, match="set storage-initializer/volume to disk"):
        admit(mount(pod({}), MODELS, "disk", claim("disk")))

    assert admit(mount(pod({"volume": "disk"}), MODELS, "disk", claim("disk"))).names == [
        "storage-initializer"
    ]
