"""Seeded ways to damage a file, and a loop that feeds the results to a reader."""

import json
import os
import random
import re
import signal
import traceback
from contextlib import contextmanager

from sora_det.common.errors import UserError

SCALE = int(os.environ.get("SORA_DET_FUZZ", "1"))
"""How many times longer than usual to search."""

_WORDS = [
    *(b"", b"-1", b"0", b"0.5", b"1e9", b"1e400", b"-1e308", b"1e-320", b"nan", b"NaN", b"inf", b"9" * 25, b"9" * 5000),
    *(b"null", b"true", b"[]", b"{}", b"[" * 3000, b'"', b",", b";", b"\n", b"\r", b"\x0c", b"\0", b"\xff", b"\\"),
    *(rb'"\ud800"', rb'"\u0000"', rb'"~\0"', rb'"\U99999999"', b"~nobody/x", b"../..", b"a" * 300, b"*a", b"&a", b"? "),
    *(b"<", b"&#0;", b"<!--", b"<object/>", b'<?xml version="1.0" encoding="big5"?>', b' xmlns="x"', b"1_0"),
    *(text.encode() for text in ("\u00b2", "\u0663", "\u2028", "\ufeff", "\x85", "\u00a0")),
]
_VALUES = [None, True, -1, 0, 1, 3, 0.5, 10**9, 2**63, -(10**30), 10**400, 1e308, float("nan"), [], {}, [[]], [0] * 4]
_VALUES += ["", " ", "x", "7", "\0", "\ud800", "\u00b2", "a/\0/b", "/", "..", "a" * 5000, "9" * 5000, "$\\x$"]


def damage_bytes(data, rng):
    """Mostly near the two ends, where headers and directories are."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        reach = rng.randrange(min(len(data), rng.choice([64, 400, len(data)])) or 1)
        at = reach if rng.random() < 0.7 else max(len(data) - 1 - reach, 0)
        kind = rng.randrange(10)
        if kind == 0:
            del data[at : rng.choice([None, at + 1, at + 16])]
        elif kind == 1:
            data[at:at] = data[rng.randrange(at + 1) : at][:64]
        else:
            new = rng.randbytes(1) if kind < 6 else rng.choice([b"\0", b"\1", b"\x7f", b"\xff"]) * rng.choice([1, 2, 4])
            data[at : at + len(new)] = new
    return bytes(data)


def damage_text(data, rng):
    """Replace a word or a sign, or put something beside it."""
    for _ in range(rng.choice([1, 1, 2])):
        start, end = rng.choice([word.span() for word in re.finditer(rb'"[^"]*"|[\w.]+|\S|$', data)])
        data = data[:start] + rng.choice(_WORDS) + data[rng.choice([start, end, end]) :]
    return damage_bytes(data, rng) if rng.random() < 0.1 else data


def damage_json(data, rng):
    """Mostly still JSON, but with one value changed or left out."""
    if rng.random() < 0.3:
        return damage_text(data, rng)
    holder = content = json.loads(data)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.9):
            break
        holder = holder[key]
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = rng.choice(_VALUES)
    return json.dumps(content).encode()


def fuzz(path, damage, read, rounds):
    """`read()` may raise only UserError, whatever `damage` does to the file. Each kind of fault is reported once."""
    clean, faults, refused = path.read_bytes(), {}, 0
    read()
    for seed in range(rounds * SCALE):
        path.write_bytes(damage(clean, random.Random(f"{path.name}{seed}")))
        try:
            with _watchdog():
                read()
        except UserError:
            refused += 1
        except (Exception, _Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = ([each for each in frames if "sora_det" in each.filename] or frames)[-1]
            faults.setdefault(
                (type(error), last.filename, last.lineno), f"seed {seed}: {last.name}: {last.line}: {error!r:.200}"
            )
    path.write_bytes(clean)
    assert not faults, "\n".join([path.name, *faults.values()])
    return refused


class _Hang(BaseException):
    pass


@contextmanager
def _watchdog():
    """Counts CPU time, which a busy machine does not stretch. A round takes milliseconds."""

    def stop(*_):
        raise _Hang

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
