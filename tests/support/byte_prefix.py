"""Byte-prefix marginalisation, one target and one entry at a time, as the reference for the real one."""

from collections import defaultdict


def longest_prefix(text, student):
    """The longest of the student's byte strings that the text starts with, or None."""
    return next((text[:end] for end in range(len(text), 0, -1) if text[:end] in student), None)


def oracle(rows, real, start, target, student):
    """The distribution over the student's byte strings for a target that starts at the byte `start` of the text.

    `real` has the teacher's tokens as bytes, and `rows` a list of (bytes, probability) for each of them. The result is
    None where step 2 has too large a tail.
    """
    at = written = 0
    while written + len(real[at]) <= start:
        written, at = written + len(real[at]), at + 1
    done = real[at][: start - written]
    entries = [(text[len(done) :], p) for text, p in rows[at] if text.startswith(done)]
    if done:
        kept = sum(p for _, p in entries)
        if 1 - sum(p for _, p in rows[at]) > kept / 10:
            return None
        entries = [(text, p / kept) for text, p in entries]
    path, last = real[at][len(done) :], entries
    while len(path) < len(target):
        at += 1
        reached = sum(p for text, p in last if text == path)
        entries = [entry for entry in entries if not (entry[0] == path and any(entry is each for each in last))]
        last = [(path + text, reached * p) for text, p in rows[at]]
        entries += [*last, (path, reached * max(0, 1 - sum(p for _, p in rows[at])))]
        path += real[at]
    result = defaultdict(float)
    for text, p in entries:
        if p and (token := longest_prefix(text, student)):
            result[token] += p
    return dict(result)
