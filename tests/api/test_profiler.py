"""torch's profiler never sees a gloo transfer. If one ended after the profile, torch would write to freed memory."""

import time

import pytest
import torch

from tests.faults.test_broken_off import LONG_WAIT
from tests.faults.test_every_interface import INTERFACES, every_interface
from tests.pool import Pool

pytestmark = pytest.mark.platforms("collective_cpu")


def profile_a_first_call(rank, interface, all_threads=False):
    """A group's first buffer posts probes, and a long wait posts status messages. Both outlast the profile."""
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True) if all_threads else None
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], experimental_config=config
    ) as profile:
        user = INTERFACES[interface](rank)
        time.sleep(LONG_WAIT * rank.index)
        user.run()
        with torch.profiler.record_function("afterwards"):
            pass
    names = {event.name for event in profile.events()}
    assert not names & {"gloo:send", "gloo:recv"}
    assert "afterwards" in names  # The profiler still sees the caller's own work.


@every_interface
def test_a_profile_of_the_calling_thread(platform, interface):
    with Pool(2) as pool:
        pool.run(profile_a_first_call, 2, platform, interface=interface)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot profile all threads")
def test_a_profile_of_all_threads(platform):
    with Pool(2) as pool:
        pool.run(profile_a_first_call, 2, platform, interface="low_latency", all_threads=True)
