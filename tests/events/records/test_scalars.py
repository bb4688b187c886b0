import numpy as np
from tensorboard.compat.proto import event_pb2

from gradwatch.events.records.scalars import Series, scalar_event, scalar_events


def test_many_events_at_once_have_the_bytes_that_protobuf_gives_each():
    random = np.random.default_rng(0)
    steps = np.array([0, 1, 127, 128, 16_383, 16_384, 2**35, 2**63 - 1, -1] * 20)
    times = random.choice([0.0, 1.7e9 + 0.125], len(steps))
    odd = [0.0, -0.0, 0.1, -3.0, 1e-50, 1e-42, 3.3e38, -1e39, 1e300, np.inf, -np.inf, np.nan]
    by_tag = {
        tag: Series(random.choice(odd, len(steps)), random.random(len(steps)) < share)
        for tag, share in {"a": 1, "größe": 0.5, "long" * 40: 0.3, "never": 0}.items()
    }
    expected = [
        scalar_event(
            step, time, {tag: v[row] for tag, (v, is_due) in by_tag.items() if is_due[row]}
        )
        for row, (step, time) in enumerate(zip(steps, times, strict=True))
    ]
    assert scalar_events(steps, times, by_tag) == expected
    values = [v for data in expected for v in event_pb2.Event.FromString(data).summary.value]
    assert {number for value in values for number in value.tensor.double_val} == {-1e39, 1e300}
