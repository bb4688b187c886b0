import pytest


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The CPU takes a GPU's paths, where no value may be read and news of a NaN comes late."""
    from gradwatch.backends.torch.inspection.replay.awaited import Awaited

    at_once = Awaited.first_failed
    monkeypatch.setattr("gradwatch.backends.torch.stats.tensors.is_on_host", lambda tensor: False)
    monkeypatch.setattr("gradwatch.backends.torch.inspection.replay.shadow.is_affordable", bool)
    monkeypatch.setattr(
        Awaited, "first_failed", lambda self, *, waiting: waiting and at_once(self, waiting=True)
    )


@pytest.fixture(params=["as it is", "as on a GPU"])
def either_device(request):
    if request.param == "as on a GPU":
        request.getfixturevalue("as_on_a_gpu")
