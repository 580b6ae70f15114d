"""`make fuzz`. A case is its target's name and a number, so any can be run again alone."""

import argparse
import faulthandler
import logging
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from itertools import count
from pathlib import Path
from random import Random

from tests.fuzz.targets import TARGETS

_CASE_CPU_S = 5
_MOST_BYTES = 6 * 2**30


class TooSlow(BaseException):
    pass


def give_up(*_):
    raise TooSlow(f"it took over {_CASE_CPU_S} s of CPU")


def fuzz(name, folder, numbers, seconds):
    """How many kinds of fault it found. Each is printed once."""
    case, places, done = TARGETS[name](folder), set(), 0
    deadline = time.process_time() + seconds
    with (folder.parent / "last-case").open("w") as note:  # It outlives a crash.
        for done, number in enumerate(numbers, 1):  # noqa: B007
            os.pwrite(note.fileno(), f"{name} --case {number}\n".ljust(60).encode(), 0)
            signal.setitimer(signal.ITIMER_PROF, _CASE_CPU_S)
            try:
                case(Random(number))
            except (Exception, TooSlow) as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                if (place := (type(error), frame.filename, frame.lineno)) not in places:
                    places.add(place)
                    print(f"FOUND: {name} --case {number}")
                    print(*(line[:600] for line in traceback.format_exception(error, limit=-4)))
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            if time.process_time() > deadline:
                break
    print(f"{name}: {done:,} cases, {len(places)} kinds of fault", flush=True)
    return len(places)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=15, help="of CPU for each (default: 15)")
    parser.add_argument("--case", type=int, help="run only this one, and keep its files")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}")

    faulthandler.enable()
    logging.disable()
    signal.signal(signal.SIGPROF, give_up)
    # So that a size in a damaged file raises MemoryError, and does not fill the machine.
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    root = Path(tempfile.mkdtemp(prefix="skipstone-fuzz-"))
    os.environ["SKIPSTONE_CACHE"] = str(root / "cache")
    print(f"Working in {root}. After a crash, last-case there names the case.", flush=True)
    found = 0
    for name in args.targets or TARGETS:
        (root / name).mkdir()
        numbers = count(Random().getrandbits(32)) if args.case is None else [args.case]
        found += fuzz(name, root / name, numbers, args.seconds)
    if args.case is None:
        shutil.rmtree(root)
    sys.exit(bool(found))


main()
