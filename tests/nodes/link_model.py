"""A small model of normal mode's links, which runs their protocol under a random schedule.

Each node has one rank, and each row one chunk. A source's tokens are cut into **spans** of `span` consecutive tokens.
The tokens of a span that go to one node are a **run**, which lies packed in one link slot, crosses in one put, and gets
one answer.

A warp is a generator, which yields a condition wherever it waits or another warp could overtake it. The network keeps
only the promises of csrc/transport/network.cuh: it delivers in any order, and reads a put's source as late as it likes.
"""

import collections
import functools
from dataclasses import dataclass


class DeadlockError(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    span: int
    link_slots: int
    warps: int  # Of each role, on each rank.
    lag: int = 0  # In a combine, by how many tokens the totals trail a rank's sums.
    answers_early: bool = False  # A planted fault: the first reader of a run answers, and not the last.


def _at_once():
    return True


class Call:
    """One call of all ranks. `destinations[source][token]` is the set of nodes that the token goes to."""

    def __init__(self, destinations, settings):
        self.destinations, self.settings, self.ranks = destinations, settings, range(len(destinations))
        # These four are indexed by (the rank that has the memory, the peer, the slot). A flag holds a span's number.
        self.outgoing, self.incoming = collections.defaultdict(dict), collections.defaultdict(dict)
        self.delivered, self.released = (collections.defaultdict(lambda: -1) for _ in range(2))
        self.progress = collections.Counter()  # How many tokens of a run or span each kind of work has finished.
        self.results = [{} for _ in self.ranks]
        self.puts = self.answers = 0
        self._tasks = []

    def run_of(self, source, node, number):
        """The tokens of a span that go to a node. A source's own node takes part in all, which keeps slots in order."""
        tokens = range(len(self.destinations[source]))[number * self.settings.span :][: self.settings.span]
        return [token for token in tokens if node == source or node in self.destinations[source][token]]

    def entries_of(self, rank):
        """What passes through a rank's ring, in (token, source) order."""
        pairs = ((token, source) for source in self.ranks for token in range(len(self.destinations[source])))
        return sorted((token, source) for token, source in pairs if rank in {source, *self.destinations[source][token]})

    def is_last(self, key, of):
        self.progress[key] += 1
        return self.progress[key] == (1 if self.settings.answers_early and key[0] == "read" else of)

    def put(self, sender, target, number):
        def deliver(slot=number % self.settings.link_slots):
            self.incoming[target, sender, slot] = dict(self.outgoing[sender, target, slot])
            yield _at_once
            self.delivered[target, sender, slot] = number

        self.puts += sender != target
        self.start(deliver())

    def answer(self, sender, target, number):
        def deliver():
            self.released[target, sender, number % self.settings.link_slots] = number
            yield _at_once

        self.answers += sender != target
        self.start(deliver())

    def start(self, generator):
        self._tasks.append([_at_once, generator])

    def start_warps(self, items, work):
        """Starts warps that claim these items in order."""

        def warp(claims):
            for item in claims:
                yield from work(item)

        claims = iter(items)
        for _ in range(self.settings.warps):
            self.start(warp(claims))

    def finish(self, random):
        while self._tasks:
            if not (ready := [task for task in self._tasks if task[0]()]):
                raise DeadlockError
            task = random.choice(ready)
            task[0] = next(task[1], None)
            if task[0] is None:
                self._tasks = [each for each in self._tasks if each is not task]
        return self.results


class Dispatch(Call):
    """A rank's result maps each (token, source) that it has read to the packet that it found."""

    def __init__(self, destinations, settings):
        super().__init__(destinations, settings)
        for rank in self.ranks:
            spans = range(-(-len(destinations[rank]) // settings.span))
            self.start_warps(spans, functools.partial(self.send_span, rank))
            self.start_warps(enumerate(self.entries_of(rank)), functools.partial(self.produce, rank))

    def send_span(self, rank, number):
        slot, previous = number % self.settings.link_slots, number - self.settings.link_slots
        readers = [node for node in self.ranks if previous >= 0 and self.run_of(rank, node, previous)]
        yield lambda: all(self.released[rank, node, slot] >= previous for node in readers)
        self.answer(rank, rank, number)  # A rank reads its own tokens from its input, so it needs no slot for them.
        for node in self.ranks:
            if node != rank and (run := self.run_of(rank, node, number)):
                self.outgoing[rank, node, slot] = {place: (token, rank) for place, token in enumerate(run)}
                self.put(rank, node, number)
                yield _at_once

    def produce(self, rank, claim):
        index, (token, source) = claim
        number = token // self.settings.span
        slot, run = number % self.settings.link_slots, self.run_of(source, rank, number)
        # The ring has one slot, so an entry waits for the one before it.
        yield (
            lambda: (
                (source == rank or self.delivered[rank, source, slot] >= number) and len(self.results[rank]) == index
            )
        )
        if source == rank:
            self.results[rank][token, source] = token, source
            return
        self.results[rank][token, source] = self.incoming[rank, source, slot].get(run.index(token))
        if self.is_last(("read", rank, source, number), len(run)):
            self.answer(rank, source, number)


class Combine(Call):
    """A rank's result maps each of its tokens to the terms that it found, by node."""

    def __init__(self, destinations, settings):
        super().__init__(destinations, settings)
        for rank in self.ranks:
            tokens = len(destinations[rank])
            lag = min(settings.lag, tokens)
            last_totals = [(None, (token, rank)) for token in range(tokens, tokens + lag)]
            self.start_warps([*enumerate(self.entries_of(rank)), *last_totals], functools.partial(self.load, rank, lag))

    def load(self, rank, lag, claim):
        index, (token, source) = claim
        if index is not None:
            yield from self.add_up_node(rank, index, token, source)
        if source == rank and token >= lag:
            yield from self.add_up_total(rank, token - lag)

    def add_up_node(self, rank, index, token, source):
        number = token // self.settings.span
        slot, run = number % self.settings.link_slots, self.run_of(source, rank, number)
        needs_credit = number >= self.settings.link_slots
        yield lambda: self.progress["ring", rank] == index
        yield lambda: not needs_credit or self.released[rank, source, slot] >= number
        self.progress["ring", rank] += 1
        yield _at_once
        self.outgoing[rank, source, slot][run.index(token)] = token, rank
        if self.is_last(("summed", rank, source, number), len(run)):
            self.put(rank, source, number)

    def add_up_total(self, rank, token):
        number, slots = token // self.settings.span, self.settings.link_slots
        nodes, slot = sorted({rank, *self.destinations[rank][token]}), number % slots
        yield lambda: all(self.delivered[rank, node, slot] >= number for node in nodes)
        self.results[rank][token] = [
            self.incoming[rank, node, slot].get(self.run_of(rank, node, number).index(token)) for node in nodes
        ]
        if self.is_last(("read", rank, number), len(self.run_of(rank, rank, number))):
            for node in self.ranks:
                if self.run_of(rank, node, number + slots):
                    self.answer(rank, node, number + slots)
