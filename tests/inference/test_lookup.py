"""The lookup in an index, and recall with a shortlist, beside their plain definitions."""

import types

import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.tasks.support import CPU
from tvlt_fast.batch import ClipInfo
from tvlt_fast.inference.library import store
from tvlt_fast.inference.library.lookup import Lookup
from tvlt_fast.ranks import Ranks
from tvlt_fast.tasks.ranking import Shortlist, recall


@given(
    st.integers(0, 1000),
    st.lists(st.integers(1, 300), max_size=3),
    st.sampled_from([1, 0.01]),
    st.sampled_from([1, 3, 40]),
)
def test_the_lookup_is_exact_even_where_float16_cannot_tell(tmp_path_factory, seed, sizes, spread, count):
    torch.manual_seed(seed)
    folder = tmp_path_factory.mktemp("index")
    query = F.normalize(torch.randn(48), dim=0)
    vectors = F.normalize(query + spread * torch.randn(sum(sizes), 48)).half().float()
    vectors[::7] = 0
    store.write_catalogue(folder, {"root": str(folder), "parts": []})
    for rows in torch.arange(sum(sizes)).split(sizes) if sizes else ():
        table = pa.table({"video": rows.numpy(), "key": rows.numpy(), "is_whole": rows.numpy()})
        store.commit(folder, [store.write_part(folder, table, {"video": vectors[rows]})])
    lookup = Lookup(folder)
    windows, scores = lookup.best("video", query, lookup.rough_scores("video", query), count)
    expected = (vectors @ query)[vectors.any(1)].sort(descending=True).values[:count]
    assert scores == pytest.approx(expected.tolist(), abs=1e-6)
    assert [(vectors[windows.cell(row, "video")] @ query).item() for row in range(len(scores))] == pytest.approx(scores)


@given(st.integers(0, 1000), st.sampled_from([0, 1, 3, 7, 30]))
def test_recall_with_a_shortlist_is_that_of_the_reranked_order(seed, length):
    torch.manual_seed(seed)
    candidates = F.normalize(torch.randn(20, 4))
    queries = F.normalize(candidates + 0.7 * torch.randn(20, 4))
    joint = torch.randn(20, 20) + torch.eye(20)
    pairs = []

    def relevance(candidate, asked, _at_once):
        pairs.extend(asked)
        return joint[torch.cat(asked)[:, 0].long(), candidate]

    ranker = types.SimpleNamespace(
        queries=lambda _batch: list(torch.arange(20.0).view(20, 1, 1)),
        candidates=lambda _batch: range(20),
        relevance=relevance,
    )
    batch = types.SimpleNamespace(clips=[ClipInfo(row, 0, 0, origin=(str(row), 0.0)) for row in range(20)])
    got = recall(ranker, [batch], Ranks(CPU), 4, Shortlist(lambda _batch: (queries, candidates), length))
    places = []
    for query, order in enumerate((queries @ candidates.T).argsort(descending=True).tolist()):
        order[:length] = sorted(order[:length], key=lambda candidate: -joint[query, candidate])
        places.append(order.index(query))
    assert got == {f"r{depth}": sum(place < depth for place in places) / 20 for depth in (1, 5, 10)}
    assert len(pairs) == 20 * min(length, 20)
