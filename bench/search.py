"""The index beside what it replaces.

python -m bench.search lookup [--windows 1000000]   the lookup beside FAISS's exact index, with its memory
python -m bench.search speed RUN DATA QUERY         a query on an index beside `search` on the videos themselves
python -m bench.search recall RUN DATA [--split S]  recall for each --rerank beside the joint model on every pair

Each takes --out FILE, a JSON Lines file to add its results to.
"""

import argparse
import operator
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import torch.nn.functional as F

import tvlt_fast
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.inference.library import changes, store
from tvlt_fast.inference.library.lookup import Lookup
from tvlt_fast.inference.library.query import nearest_moments
from tvlt_fast.inference.loading import inferring, load
from tvlt_fast.inference.rows import Rows
from tvlt_fast.ranks import Ranks
from tvlt_fast.runs.scored_rows import choose_rows
from tvlt_fast.tasks.projection import projector_for

from .recording import append_results

WIDTH = 256
SHORTLISTS = (0, 5, 10, 20, 50, 100)
IN_PROCESS = {"workers": 0}  # so that processor time counts the decoding
Results = list[dict[str, Any]]


def processor_seconds(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time the contenders in turns, and return each one's median."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            began = time.process_time()
            work()
            times[name].append(time.process_time() - began)
    return {name: statistics.median(own) for name, own in times.items()}


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def lookup(windows: int) -> Results:
    """Every window is a file of its own, which makes the largest tables."""
    import faiss

    torch.manual_seed(0)
    faiss.omp_set_num_threads(torch.get_num_threads())
    flat = faiss.IndexFlatIP(WIDTH)
    queries = F.normalize(torch.randn(40, WIDTH))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store.write_catalogue(folder, {"root": name, "parts": []})
        for rows in torch.arange(windows).split(changes.PART_WINDOWS):
            vectors = F.normalize(torch.randn(len(rows), WIDTH))
            names = [f"collection/folder-{row // 1000:04}/clip-{row:07}.mp4" for row in rows.tolist()]
            times = {"start": [0.0] * len(rows), "end": [10.0] * len(rows)}
            table = pa.table({"video": names, **times, "key": names, "is_whole": [True] * len(rows)})
            store.commit(folder, [store.write_part(folder, table, {"video": vectors})])
            flat.add(vectors.numpy())
        size = sum(path.stat().st_size for path in folder.glob("parts/*")) / 1e6

        before = resident_mb()
        began = time.process_time()
        opened = Lookup(folder)
        nearest_moments(opened, "video", queries[0], 10, None)
        about = {"windows": windows, "opening_s": round(time.process_time() - began, 2), "disk_mb": round(size)}
        same = 0
        for query in queries:
            ours = {int(row["file"][-11:-4]) for row in nearest_moments(opened, "video", query, 10, None)[0]}
            same += len(ours & set(flat.search(query[None].numpy(), 10)[1][0].tolist()))
        about |= {"memory_mb": round(resident_mb() - before), "share_of_faiss_hits": same / (10 * len(queries))}
        contenders = {
            "ours_ms": lambda: nearest_moments(opened, "video", queries[1], 10, None),
            "faiss_ms": lambda: flat.search(queries[1:2].numpy(), 10),
        }
        return [about | {name: round(1e3 * seconds, 1) for name, seconds in processor_seconds(contenders, 21).items()}]


def speed(run: str, data: str, query: str) -> Results:
    model = tvlt_fast.Tvlt.from_pretrained(run)
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        windows = tvlt_fast.index(model, data, folder, **IN_PROCESS).windows
        times = {"indexing": time.process_time() - began}
        contenders = {
            "repeating index": lambda: tvlt_fast.index(model, data, folder, **IN_PROCESS),
            "index, --rerank 0": lambda: tvlt_fast.search(model, query, folder, rerank=0, **IN_PROCESS),
            "index, --rerank 20": lambda: tvlt_fast.search(model, query, folder, rerank=20, **IN_PROCESS),
        }
        times |= processor_seconds(contenders, 5)
    joint_only = IN_PROCESS | {"contrastive_weight": 0, "hard_negatives": 0}  # one pass a window, the least it can take
    times |= processor_seconds({"no index": lambda: tvlt_fast.search(model, query, data, **joint_only)}, 1)
    about = {"data": Path(data).name, "rows": len(open_source(data)), "windows": windows}
    return [about | {"contender": name, "processor_ms": round(1e3 * seconds, 1)} for name, seconds in times.items()]


def recall(run: str, data: str, split: str, most: int) -> Results:
    """Score every pair once, both ways, and rank by each shortlist as `eval --rerank` does."""
    loaded = load(run, IN_PROCESS)
    ranker = loaded.task.ranker
    projector = projector_for(loaded.task.model, run, loaded.recipe.clips.num_frames)
    manifest = choose_rows(run, data, split).rows.sample(most)
    with inferring(loaded.task.model, loaded.recipe, loaded.device):
        batches = list(Rows(loaded.task, loaded.recipe, manifest, Ranks(loaded.device)).clips())
        vectors = [projector.vectors(batch) for batch in batches]
        queries = [query for batch in batches for query in ranker.queries(batch)]
        frames = [candidate for batch in batches for candidate in ranker.candidates(batch)]
        joint = torch.stack([ranker.relevance(candidate, queries, 64).cpu() for candidate in frames], 1)
    sound, video = (torch.cat([some[name] for some in vectors]) for name in ("sound", "video"))
    by_cosine = (sound @ video.T).argsort(1, descending=True)
    labels = [clip.cells.get("label") for batch in batches for clip in batch.clips]
    count = len(labels)
    results = []
    for length in (*(length for length in SHORTLISTS if length < count), count):
        listed = by_cosine[:, :length]
        order = torch.cat(
            [listed.gather(1, joint.gather(1, listed).argsort(1, descending=True)), by_cosine[:, length:]], 1
        )
        places = (order == torch.arange(count)[:, None]).nonzero()[:, 1]
        shares = {f"r{depth}": (places < depth).float().mean().item() for depth in (1, 5, 10)}
        if None not in labels:
            first_labels = [labels[hit] for hit in order[:, 0]]
            shares["first_hit_has_label"] = statistics.fmean(map(operator.eq, first_labels, labels))
        about = {"data": Path(data).name, "split": split, "rows": count, "rerank": length}
        results.append(about | {name: round(100 * share, 1) for name, share in shares.items()})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {function: commands.add_parser(function.__name__) for function in (lookup, speed, recall)}
    parsers[lookup].add_argument("--windows", type=int, default=1_000_000)
    for function in (speed, recall):
        parsers[function].add_argument("run")
        parsers[function].add_argument("data")
    parsers[speed].add_argument("query")
    parsers[recall].add_argument("--split", default="val")
    parsers[recall].add_argument("--most", type=int, default=500, help="rows; the joint model scores their square")
    for function, own in parsers.items():
        own.add_argument("--out", type=Path)
        own.set_defaults(function=function)
    arguments = vars(parser.parse_args())
    function = arguments.pop("function")
    out = arguments.pop("out")
    about = {"benchmark": function.__name__, "threads": torch.get_num_threads()}
    append_results(out, [about | result for result in function(**arguments)])


if __name__ == "__main__":
    main()
