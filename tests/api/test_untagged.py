"""NCCL has no tags, so the collective backend takes another path there. gloo can stand in for it on any machine."""

from unittest import mock

import pytest

from deep_ep import MismatchError
from deep_ep._backends.point_to_point import PointToPoint
from tests.cases import Case, round_trip
from tests.low_latency_cases import Step, clean, make_buffer
from tests.pool import Platform


class UntaggedPointToPoint(PointToPoint):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.has_tags = False


def both_modes(rank):
    with mock.patch("deep_ep._runtime.endpoint.PointToPoint", UntaggedPointToPoint):
        buffer = make_buffer(rank, num_nvl_bytes=16 << 10)
        with pytest.raises(ValueError, match=r"enable_shrink.*needs a gloo group"):
            make_buffer(rank, enable_shrink=True)
    round_trip(rank, buffer, Case(tokens=(90, 0, 7), routing="sparse"))
    Step(rank).run(buffer)
    with pytest.raises(MismatchError, match="hidden"):
        Step(rank, Case(hidden=128 + 128 * rank.index)).dispatch(buffer)
    clean(buffer)
    Step(rank).run(buffer)


def test_both_modes_without_tags(pool):
    pool.run(both_modes, (2, 3, 5), Platform("collective", "cpu"))
