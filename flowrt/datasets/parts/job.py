"""Give a task to each part that is not finished, and mark the folder once all are."""

from __future__ import annotations

from collections import Counter
from contextlib import closing

from flowrt.datasets.common import BAD_ROWS, Progress, Summary, input_changed
from flowrt.datasets.identity import InputDigests
from flowrt.datasets.parts.folder import FORMAT_VERSION, PartsFolder, Record
from flowrt.datasets.parts.writers import Part, TableParts, ZarrParts
from flowrt.datasets.tables.dataset import Dataset
from flowrt.datasets.tasks import Proof, Tasks, same_files
from flowrt.errors import Fail, InvalidArgument


def write_parts(
    dataset: Dataset,
    folder: PartsFolder,
    writer: TableParts | ZarrParts,
    tasks: Tasks,
    digests: InputDigests,
    on_progress: Progress,
) -> Summary:
    plan, claim = folder.plan, folder.claim
    edges, count = plan["edges"], len(plan["edges"]) - 1

    def finished_parts() -> dict[int, Record]:
        files = folder.files()
        records = folder.records(files).items()
        return {n: record for n, record in records if files >= {*writer.names(n, count, claim.job)}}

    def part(number: int) -> Part:
        split = dataset.split(edges[number], edges[number + 1])
        return Part(number, count, split, plan["batch"], plan.get("chunk", 0), claim)

    def proofs(part: Part) -> list[Proof]:
        return [claim, *same_files(part.split.files)]

    records = finished_parts()
    done = resumed = sum(edges[number + 1] - edges[number] for number in records)
    on_progress(done, dataset.rows)
    for name in writer.folders():
        folder.make_folder(name)
    left = [number for number in range(count) if number not in records]
    with closing(tasks.map(writer, left, proofs, part)) as finished:
        for index, record in finished:
            records[number := left[index]] = record
            _check_alike(records, next(iter(records)), number, edges)
            done += edges[number + 1] - edges[number]
            on_progress(done, dataset.rows)
    for number in records:
        _check_alike(records, 0, number, edges)
    if changed := digests.changed():
        folder.discard()
        raise input_changed(changed)
    if len(finished_parts()) < count:
        claim.check()
        raise Fail(f"parts were removed from {claim.name!r} during the job; run the job again")
    counts = sum((Counter(record.counts) for record in records.values()), Counter[str]())
    summary = {"version": FORMAT_VERSION, "rows": done, BAD_ROWS: counts[BAD_ROWS], "parts": count}
    *others, marker = writer.closing_files(plan, summary).items()
    for name, content in others:
        claim.write(name, content)
    folder.finish(*marker)
    return Summary.of(dataset.rows, resumed, counts, [claim.name])


def _check_alike(records: dict[int, Record], one: int, other: int, edges: list[int]) -> None:
    if records[one].schema != records[other].schema:
        raise InvalidArgument(
            f"the results from row {edges[one]} and from row {edges[other]} differ in type or "
            "shape; one column cannot hold both"
        )
