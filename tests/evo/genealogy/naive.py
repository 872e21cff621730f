"""The queries by their definitions, on a list of rows."""

import math


def line(rows, individual):
    found = [individual]
    while rows[found[-1]]["parent_id"] is not None:
        found.append(rows[found[-1]]["parent_id"])
    return found


def descendants(rows, individual):
    return [row["id"] for row in rows if individual in line(rows, row["id"])[1:]]


def mrca(rows, individuals):
    return max(set.intersection(*(set(line(rows, each)) for each in individuals)), default=None)


def generation(rows, number):
    return [row for row in rows if row["generation"] == number]


def living(rows):
    return [row["id"] for row in generation(rows, rows[-1]["generation"])]


def survivors(rows):
    return sorted({ancestor for tip in living(rows) for ancestor in line(rows, tip)})


def best(rows):
    return min((row for row in rows if math.isfinite(row["risk"])), key=lambda r: (r["risk"], -r["id"]))["id"]
