"""The layers' shared buffer lives as long as it has users, and is replaced once it has failed."""

import contextlib
import copy
import gc
import os
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import deep_ep
from tests.nn import models
from tests.nn.models import assert_works, make_layer, routed_batch
from tests.pool import Pool

pytestmark = pytest.mark.platforms("collective_cpu", "native")


@contextlib.contextmanager
def new_buffers():
    """Yields a list that gets a weak reference to each buffer that is made."""
    gc.collect()
    made, construct = [], deep_ep.ElasticBuffer.__init__

    def note(buffer, *arguments, **options):
        construct(buffer, *arguments, **options)
        made.append(weakref.ref(buffer))

    with mock.patch.object(deep_ep.ElasticBuffer, "__init__", note):
        yield made


@pytest.fixture(scope="module")
def job():
    """Two ranks that are a whole job, so that they can make groups, and that have no layers from other tests."""
    with Pool(2) as pool:
        yield pool


def make_a_new_layer_after_a_time_out(rank, missed):
    """Rank 1 never learns of the failure. On kernels, rank 0 does not know yet that its combine will fail."""
    assert_works(rank, make_layer(rank))  # Warms up, so that no rank is slow for other reasons.
    gc.collect()
    rank.barrier()
    with mock.patch.dict(os.environ, DEEP_EP_TIMEOUT="2"):
        old = make_layer(rank)
    if missed == "combine":
        rows, _, _, handle = old.dispatcher.dispatch(*routed_batch(rank, rank.index))
        if rank.index == 0:
            with contextlib.suppress(deep_ep.PeerTimeoutError):
                old.dispatcher.combine(rows, handle)
    elif rank.index == 0:
        with pytest.raises(deep_ep.PeerTimeoutError):
            old(*routed_batch(rank, 0))
    rank.barrier()
    assert_works(rank, make_layer(rank))
    assert_works(rank, old)


@pytest.mark.parametrize("missed", ["dispatch", "combine"])
def test_a_new_layer_works_after_a_time_out(job, platform, missed):
    job.run(make_a_new_layer_after_a_time_out, 2, platform, missed=missed)


def keep_the_buffer_for_its_users(rank):
    with new_buffers() as buffers:
        layers = [make_layer(rank), make_layer(rank)]
        layers.append(copy.deepcopy(layers[0]))
        x, *routing = routed_batch(rank, rank.index)
        y = layers[2](x.requires_grad_(), *routing)
        del layers
        gc.collect()
        assert len(buffers) == 1 and buffers[0]() is not None
        y.sum().backward()
        assert buffers[0]() is None
        (expected,) = torch.autograd.grad(models.AllExperts().to(rank.device)(x, *routing).sum(), x)
        torch.testing.assert_close(x.grad, expected, rtol=2e-5, atol=2e-5)

        layer = deep_ep.nn.ExpertParallel(lambda rows, _: rows, models.EXPERTS, rank.group, backend=rank.backend)
        with torch.no_grad():
            graph = make_fx(layer)(x, *routing)
            del layer
            gc.collect()
            torch.testing.assert_close(graph(x, *routing), x)
        del graph
        gc.collect()
        assert len(buffers) == 2 and buffers[1]() is None

        # Only rank 0 still has the shared buffer, as if only rank 1 had collected its garbage.
        layers = [make_layer(rank)][rank.index :]
        assert (buffers[2]() is not None) == bool(layers)
        assert_works(rank, make_layer(rank))
        del layers

        # A pickle is a user too, until its group is destroyed and another layer is made.
        pickled = pickle.dumps(make_layer(rank, group=(group := dist.new_group())))
        gc.collect()
        assert_works(rank, pickle.loads(pickled))
        rank.barrier()
        dist.destroy_process_group(group)
        make_layer(rank)
        gc.collect()
        assert not any(buffer() for buffer in buffers)


def test_the_buffer_lives_as_long_as_its_users(job, platform):
    job.run(keep_the_buffer_for_its_users, 2, platform)


def make_and_destroy_groups(rank):
    def in_use():
        gc.collect()
        return sum(each() is not None for each in buffers), len(os.listdir("/proc/self/fd"))

    counts, threads = [], []
    with new_buffers() as buffers:
        for _ in range(6):
            group = dist.new_group(backend=dist.get_backend(rank.group))
            network = models.make_network(rank, group=group)
            models.mean_loss(network, rank, [rank.index]).backward()
            rank.barrier()
            dist.destroy_process_group(group)
            del network, group
            counts.append(in_use())
            threads.append(len(os.listdir("/proc/self/task")))
    assert counts[-1][0] == 0 and counts[-1][1] <= counts[1][1], counts
    assert threads[-1] - threads[1] < 4, threads  # The pool of helper threads may still grow. A group has 3 threads.


def test_groups_and_layers_in_a_loop_leave_nothing_behind(job, platform):
    job.run(make_and_destroy_groups, 2, platform)
