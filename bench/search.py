"""The index beside what it replaces.

python -m bench.search lookup [--windows 1000000]   the lookup beside FAISS's exact index, with its memory
python -m bench.search speed RUN DATA QUERY         a query on an index beside `search` on the videos themselves
python -m bench.search recall RUN DATA [--split S]  recall for each --rerank beside the joint model on every pair
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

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

WIDTH = 256
SHORTLISTS = (0, 5, 10, 20, 50, 100)
IN_PROCESS = {"workers": 0}  # so that processor time counts the decoding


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


def lookup(windows: int) -> None:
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
        print(f"opening it, its checksums and the first query: {time.process_time() - began:.2f} s")
        same = 0
        for query in queries:
            ours = {int(row["file"][-11:-4]) for row in nearest_moments(opened, "video", query, 10, None)[0]}
            same += len(ours & set(flat.search(query[None].numpy(), 10)[1][0].tolist()))
        print(f"{size:.0f} MB on disk; memory grew by {resident_mb() - before:.0f} MB")
        print(f"{same} of FAISS's {10 * len(queries)} hits, from float32 vectors, are ours too")
        contenders = {
            "tvlt-fast, with files and times": lambda: nearest_moments(opened, "video", queries[1], 10, None),
            "FAISS IndexFlatIP": lambda: flat.search(queries[1:2].numpy(), 10),
        }
        for contender, seconds in processor_seconds(contenders, 21).items():
            print(f"{contender}: {1e3 * seconds:.1f} ms")


def speed(run: str, data: str, query: str) -> None:
    model = tvlt_fast.Tvlt.from_pretrained(run)
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        windows = tvlt_fast.index(model, data, folder, **IN_PROCESS).windows
        print(f"indexing {windows} windows of {len(open_source(data))} rows: {time.process_time() - began:.1f} s")
        contenders = {
            "repeating index": lambda: tvlt_fast.index(model, data, folder, **IN_PROCESS),
            "index, --rerank 0": lambda: tvlt_fast.search(model, query, folder, rerank=0, **IN_PROCESS),
            "index, --rerank 20": lambda: tvlt_fast.search(model, query, folder, rerank=20, **IN_PROCESS),
        }
        times = processor_seconds(contenders, 5)
    joint_only = IN_PROCESS | {"contrastive_weight": 0, "hard_negatives": 0}  # one pass a window, the least it can take
    times |= processor_seconds({"no index": lambda: tvlt_fast.search(model, query, data, **joint_only)}, 1)
    for contender, seconds in times.items():
        print(f"{contender}: {1e3 * seconds:.1f} ms, {times['no index'] / seconds:.0f}x")


def recall(run: str, data: str, split: str, most: int) -> None:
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
    print(f"{count} {split} rows\n| --rerank | R@1 | R@5 | R@10 | first hit has the label |")
    for length in (*(length for length in SHORTLISTS if length < count), count):
        listed = by_cosine[:, :length]
        order = torch.cat(
            [listed.gather(1, joint.gather(1, listed).argsort(1, descending=True)), by_cosine[:, length:]], 1
        )
        places = (order == torch.arange(count)[:, None]).nonzero()[:, 1]
        shares = [(places < depth).float().mean().item() for depth in (1, 5, 10)]
        shares.append(statistics.fmean(labels[hit] == label for hit, label in zip(order[:, 0], labels, strict=True)))
        cells = ["every pair" if length == count else str(length), *(f"{100 * share:.1f}" for share in shares)]
        if None in labels:
            cells[-1] = "no labels"
        print(f"| {' | '.join(cells)} |")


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
        own.set_defaults(function=function)
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
