"""The trace files and pickles that each recorded release wrote still open, and mean the same."""

import json
import pickle

import pytest

from deep_ep import DeepEPError
from tests.compatibility import RELEASES, samples
from tests.compatibility.comparison import value_changes
from tests.compatibility.interface import run_json
from tests.pool import PLATFORMS

each_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)


def read_json(path):
    return json.loads(path.read_text())


def unpickle(release, name):
    return pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())


@each_release
def test_the_traces_give_the_same_report(release):
    report = run_json("report", str(release / "traces"))
    assert list(value_changes(read_json(release / "report.json"), report)) == []


@each_release
def test_the_pickles_have_the_same_contents(release):
    recorded = read_json(release / "pickles.json")["contents"]
    loaded = {name: unpickle(release, name) for name in recorded}
    assert [type(value).__name__ for value in loaded.values()] == list(recorded)
    assert list(value_changes(recorded, {name: samples.contents(value) for name, value in loaded.items()})) == []


def output_after_loading(rank, release):
    inputs = samples.X, samples.TOPK_IDX, samples.TOPK_WEIGHTS
    pickled, layer = unpickle(release, "ExpertParallel"), samples.make_layer(rank.group)
    with pytest.raises(DeepEPError, match="state_dict"):  # Its buffer stayed in the process that pickled it.
        pickled(*inputs)
    layer.load_state_dict(pickled.state_dict())
    return samples.contents(layer(*inputs))


@each_release
def test_a_new_layer_with_the_pickled_state_gives_the_same_output(pool, release):
    (output,) = pool.run(output_after_loading, 1, PLATFORMS["collective_cpu"], release=release)
    assert output == read_json(release / "pickles.json")["output of the layer"]


@pytest.mark.parametrize(
    ("new", "changes"),
    [
        ({"runs": [{"us": 1.5, "new": 0}], "new": 0}, []),
        ({"runs": [{"microseconds": 1.5}]}, ["/runs/0/us is gone"]),
        ({"runs": [{"us": 1.501}]}, ["/runs/0/us is 1.501, not 1.5"]),
        ({"runs": [{"us": "1.5"}]}, ["/runs/0/us is '1.5', not 1.5"]),
        ({"runs": []}, ["/runs is [], not [{'us': 1.5}]"]),
    ],
)
def test_a_report_may_only_gain_keys(new, changes):
    assert list(value_changes({"runs": [{"us": 1.5}]}, new)) == changes
