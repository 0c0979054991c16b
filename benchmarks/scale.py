"""Fails if ten times the work takes over ten times the time or the memory: `python -m benchmarks.scale [NAME...]`.

What an engine takes as it runs includes its fixed cost, and must stay under ten times. A single operation has next to
none, so linear is ten times already, and it gets an allowance.
"""

import sys

from benchmarks import scale_engines, scale_parts
from benchmarks.measures import print_head, print_row

TIMES = 10
ALLOWANCE = 1.5  # For sorting, the processor's caches and noise. A square would show as 100 times.


def main():
    known = {name: load.compare for name, load in scale_engines.LOADS.items()} | scale_parts.PARTS
    names = sys.argv[1:] or list(known)
    if not known.keys() >= set(names):
        sys.exit(f"the names are {', '.join(known)}")
    print_head("ten times", "once")
    too_steep = []
    for name in names:
        print(name)
        for what, larger, usual in known[name]((TIMES, 1)):
            print_row(f"  {what}", larger, usual)
            highest = TIMES if what in scale_engines.STEADY else TIMES * ALLOWANCE
            if larger > highest * usual:
                too_steep.append(f"{name}: {what}")
    if too_steep:
        sys.exit("These grow faster than the work:\n" + "\n".join(too_steep))


if __name__ == "__main__":
    main()
