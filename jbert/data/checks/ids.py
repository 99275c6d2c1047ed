"""Line up the rows of several files by their ids."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jbert.errors import UserError

log = logging.getLogger(__name__)

_BY_POSITION = "To match the rows by their order, pass --id-field=none."


def matching_rows(ids: Mapping[str, Sequence[str] | None], may_repeat: set[str]) -> dict[str, list[list[int]]]:
    """Return, for each file, the rows that go with each row of the first, or nothing if they are in one order.

    A file without ids has None. Those in `may_repeat` can have several rows for one id.
    """
    known = {path: file_ids for path, file_ids in ids.items() if file_ids is not None}
    if len({tuple(file_ids) for file_ids in known.values()}) < 2:
        return {}
    (first, order), *_ = known.items()
    if without := [path for path in ids if path not in known]:
        raise UserError(
            f"The files' ids are not in one order, and {without[0]} has none to match it by. "
            f"Give it an `id` column. {_BY_POSITION}"
        )
    matched = {}
    for path, file_ids in known.items():
        rows = defaultdict(list)
        for number, identifier in enumerate(file_ids):
            rows[identifier].append(number)
        repeated = next((identifier for identifier, numbers in rows.items() if len(numbers) > 1), None)
        if repeated is not None and path not in may_repeat:
            raise UserError(f"{path} has the id `{repeated}` more than once. Give each row its own. {_BY_POSITION}")
        if unmatched := sorted(rows.keys() ^ set(order)):
            has, lacks = (path, first) if unmatched[0] in rows else (first, path)
            raise UserError(
                f"{has} has the id `{unmatched[0]}` and {lacks} does not; they have {len(known[has]):,} and "
                f"{len(known[lacks]):,} rows. Give both the same ids. {_BY_POSITION}"
            )
        matched[path] = [rows[identifier] for identifier in order]
    log.warning(f"The files' rows are in different orders, so they are matched by id, in the order of {first}.")
    return matched
