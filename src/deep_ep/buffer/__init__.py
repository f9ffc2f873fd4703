"""`Buffer`, with DeepEP's signatures. It checks the arguments, picks the stream, and shapes the backend's results."""

from __future__ import annotations

from deep_ep import checks
from deep_ep.backends.native import loader
from deep_ep.buffer.low_latency import LowLatencyMethods
from deep_ep.buffer.normal import NormalMethods
from deep_ep.config import Config


class Buffer(NormalMethods, LowLatencyMethods):
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    All ranks of the group construct it together, and then make the same calls in the same order.
    """

    num_sms: int = 20

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether this build has kernels that use sm90's copy engine."""
        return bool(loader.core().has_sm90_features)

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets how many SMs a `dispatch` or `combine` may occupy when it is given no `config`."""
        Buffer.num_sms = checks.integer("new_num_sms", new_num_sms)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        checks.integer("num_ranks", num_ranks, 1)
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Buffer.get_dispatch_config(num_ranks)
