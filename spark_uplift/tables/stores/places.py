"""Whether two locations overlap, however each is spelled. Where a store leaves doubt, they do."""

import glob
import os
import re
import socket
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote, urlsplit

from spark_uplift.tables.stores.catalog import described
from spark_uplift.tables.stores.filesystems import local_path, locate
from spark_uplift.tables.stores.location import Location

_JDBC_URL = re.compile(r"jdbc:[\w:]+@?//(?:[^@/;?]*@)?(\[.*?\]|[^/:;?]+)(?::(\d+))?/?([^;?]*)")
_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3", "abfss": "abfs", "wasbs": "wasb", "webhdfs": "hdfs"}


def relation(output: Location, other: Location, spark: Any = None) -> str | None:
    """The output "is" the other, "holds" it or "is inside" it, or None.

    A table and the folder of its files "hold" each other, since the table may not show all that they hold.
    """
    if output.is_jdbc or other.is_jdbc:
        return "is" if output.is_jdbc and other.is_jdbc and _is_same_database_table(output, other) else None
    written, read = _places(output, spark), _places(other, spark)
    if _is_within(written[0], read[0]) and _is_within(read[0], written[0]):
        return "is"
    if any(_is_within(theirs, ours) for ours in written[:2] for theirs in read):
        return "holds"
    for ours in written[:2]:
        if any(_is_within(ours, theirs) for theirs in read[:2]) or _is_matched(ours, read[0]):
            return "is inside"
    return None


def _places(location: Location, spark: Any) -> list[PurePath]:
    """Its name, resolved, and then any folder and files that the name stands for."""
    if location.table is None:
        place = _resolved(location.name, spark)
        return [place, *(Path(match).resolve() for match in glob.glob(str(place)) if isinstance(place, Path))]
    parts = _name_parts(location.table)
    if spark is None:
        return [PurePath("table:", *parts)]
    current = [spark.catalog.currentCatalog().casefold(), spark.catalog.currentDatabase().casefold()]
    places = [PurePath("table:", *current[: max(3 - len(parts), 0)], *parts)]
    with suppress(Exception):  # The table may not exist, and a catalog may keep its storage to itself.
        if folder := described(spark, location.table).get("Location"):
            places.append(_resolved(folder, spark))
        if location.side == "input":  # A view's files, and a partition's, can be anywhere.
            resolve = cache(lambda parent: _resolved(parent, spark))
            files = (unquote(url).rpartition("/") for url in spark.table(location.table).inputFiles())
            places += [resolve(at) / name for at, _, name in files if not f"{at}/".startswith(f"{folder}/")]
    return places


def _resolved(name: str, spark: Any) -> PurePath:
    """A Path if it is on this machine."""
    files, name = locate(name, spark)
    name = files.resolve(name) if files else name
    if path := local_path(name):
        return path.resolve()
    url = urlsplit(name.replace("?", "%3F").replace("#", "%23"))
    host = re.sub(r":\d+$", "", url.netloc.casefold())  # The default port may be spelled out or not.
    scheme = _SCHEME_ALIASES.get(url.scheme, url.scheme)
    return PurePath(f"{scheme}:{host}", os.path.normpath(unquote(url.path))[1:])


def _is_within(inner: PurePath, outer: PurePath) -> bool:
    """A bind mount, or a disk that ignores letter case, gives one folder two resolved paths."""
    if isinstance(inner, Path) and isinstance(outer, Path) and outer.exists():
        return any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))
    return inner.is_relative_to(outer)


def _is_matched(path: PurePath, pattern: PurePath) -> bool:
    """An input's name may have wildcards, which do not reach across folders."""
    return len(path.parts) >= len(pattern.parts) and all(map(_part_matches, path.parts, pattern.parts))


def _part_matches(name: str, pattern: str) -> bool:
    if not (braces := re.search(r"\{([^{}]*)\}", pattern)):
        return name == pattern or fnmatchcase(name, pattern)
    return any(_part_matches(name, pattern.replace(braces[0], choice, 1)) for choice in braces[1].split(","))


def _name_parts(name: str) -> list[str]:
    return re.sub(r'[`"\s\[\]]', "", name).casefold().split(".")


def _is_same_database_table(output: Location, other: Location) -> bool:
    written = _name_parts(output.options.get("dbtable", ""))
    read = other.options.get("dbtable") or other.options.get("query", "")
    if other.is_query:
        same_name = written[-1] in re.findall(r"\w+", read.casefold())
    else:
        same_name = all(map(str.__eq__, reversed(written), reversed(_name_parts(read))))
    return same_name and _is_same_database(output.name, other.name)


def _is_same_database(first: str, second: str) -> bool:
    if not (one := _JDBC_URL.match(first)) or not (two := _JDBC_URL.match(second)):
        return re.split("[;?]", first)[0] == re.split("[;?]", second)[0]
    # The port and the database may be left to the driver's defaults.
    if any(one[part] and two[part] and one[part] != two[part] for part in (2, 3)):
        return False
    return one[1].casefold() == two[1].casefold() or not _addresses(one[1]).isdisjoint(_addresses(two[1]))


def _addresses(host: str) -> set[Any]:
    with suppress(OSError):
        return {found[4][0] for found in socket.getaddrinfo(host.strip("[]"), None)}
    return set()
