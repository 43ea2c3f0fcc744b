"""The marginalisation alone, on vocabularies small enough to check by eye or by brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.byte_prefix import longest_prefix, oracle

from tokenkiln.distill.byte_prefix import BytePrefixes
from tokenkiln.distill.entries import Targets, TeacherRows
from tokenkiln.distill.view import Kind


def project(student, teacher, rows, real, labels, k=None, spare=()):
    """Each label's distribution by the student's ids, or its `Kind` if it has none. `rows` go by the teacher's ids."""
    probs = np.array(rows, float)
    ids = np.argsort(-probs, axis=1, kind="stable")[:, :k]
    with np.errstate(divide="ignore"):
        logprobs = np.log(probs)
    stored = TeacherRows(ids, np.take_along_axis(logprobs, ids, 1), np.array(real), logprobs[range(len(real)), real])
    theirs = np.cumsum([0, *(len(teacher[token]) for token in real)])
    ours = np.cumsum([0, *(len(student[token]) for token in labels)])[:-1]
    at, none = np.searchsorted(theirs, ours, side="right") - 1, np.zeros(len(labels), np.uint8)
    targets = Targets(np.array(labels), at, ours - theirs[at], none, none == 1)
    entries, kinds = BytePrefixes(student, teacher, {}, spare)(stored, targets)
    found, logprobs = entries.summed().ranked(len(labels), len(student))
    assert (logprobs[:, 1:] <= logprobs[:, :-1]).all()
    return [
        Kind(kind)
        if kind
        else {int(token): float(np.exp(value)) for token, value in zip(*row, strict=True) if token >= 0}
        for kind, *row in zip(kinds, found, logprobs, strict=True)
    ]


def test_a_target_at_the_start_of_a_teachers_token_and_one_inside_it():
    student, teacher = [b"Br", b"Cat", b"ead", b"eads", b"eak"], [b"Bread", b"Breads", b"Break", b"Cat"]
    first, second = project(student, teacher, [[0.4, 0.2, 0.3, 0.1]], [0], [0, 2])
    assert first == pytest.approx({0: 0.9, 1: 0.1})
    assert second == pytest.approx({2: 4 / 9, 3: 2 / 9, 4: 3 / 9})


def test_a_target_that_runs_past_the_teachers_token():
    rows = [[0.8, 0.2, 0], [0, 0.5, 0.5]]
    (row,) = project([b"1", b"2", b"12", b"13"], [b"1", b"2", b"3"], rows, [0, 1], [2])
    assert row == pytest.approx({2: 0.4, 3: 0.4, 1: 0.2})


def test_the_next_rows_tail_and_its_control_tokens_stay_with_the_shorter_token():
    rows = [[1, 0, 0, 0], [0, 0.6, 0.1, 0.3]]
    (row,) = project([b"1", b"12", b"13", b"1<"], [b"1", b"2", b"3", b""], rows, [0, 1], [1], k=2)
    assert row == pytest.approx({1: 0.6, 0: 0.4})


def test_a_real_token_outside_the_top_k_is_added_and_a_large_tail_gives_no_row():
    student, teacher = [b"a", b"b", b"c", b"x"], [b"x", b"ab", b"ac"]
    first, second = project(student, teacher, [[0.7, 0.1, 0.2]], [1], [0, 1], k=1)
    assert (first, second) == (pytest.approx({3: 0.7, 0: 0.1}), Kind.LARGE_TAIL)
    assert project(student, teacher, [[0.7, 0.28, 0.02]], [1], [0, 1], k=1)[1] == pytest.approx({1: 1})


def test_spaces_and_tabs_get_no_row_but_a_newline_does():
    pieces = [b"\n", b"  ", b"\t", b" a"]
    found = project(pieces, pieces, [[0.25] * 4] * 4, [0, 1, 2, 3], [0, 1, 2, 3])
    assert [row == Kind.WHITESPACE for row in found] == [False, True, True, False]


@pytest.mark.parametrize(("label", "expected"), [(0, {0: 0.6, 3: 0.4}), (2, {2: 0.6, 3: 0.4})])
def test_a_byte_token_gives_way_to_the_ordinary_piece_unless_it_is_the_target(label, expected):
    (row,) = project([b"A", b"B", b"A", b"B"], [b"A", b"B"], [[0.6, 0.4]], [0], [label], spare=[0, 1])
    assert row == pytest.approx(expected)


def tokenize(text, pieces, rng):
    """Any split of the text into pieces, not only the greedy one."""
    tokens = []
    while text:
        tokens.append(int(rng.choice([token for token, piece in enumerate(pieces) if text.startswith(piece)])))
        text = text[len(pieces[tokens[-1]]) :]
    return tokens


words = st.text("abc", min_size=2, max_size=4).map(str.encode)
vocabularies = st.sets(words, max_size=14).map(lambda longer: [b"a", b"b", b"c", *sorted(longer)])


@settings(max_examples=150)
@given(vocabularies, vocabularies, st.text("abc", min_size=1, max_size=14), st.integers(1, 17), st.integers(0, 99))
def test_any_two_small_vocabularies_agree_with_brute_force(student, teacher, text, k, seed):
    rng = np.random.default_rng(seed)
    real, labels = tokenize(text.encode(), teacher, rng), tokenize(text.encode(), student, rng)
    probs = rng.dirichlet(np.full(len(teacher), 0.5), len(real))
    stored = [
        [(teacher[token], row[token]) for token in {*np.argsort(-row)[:k], own}]
        for row, own in zip(probs, real, strict=True)
    ]
    start = 0
    for label, found in zip(labels, project(student, teacher, probs, real, labels, k), strict=True):
        expected = oracle(stored, [teacher[token] for token in real], start, student[label], student)
        start += len(student[label])
        if expected is None:
            assert found == Kind.LARGE_TAIL
        else:
            for token, piece in enumerate(student):
                assert found.get(token, 0) == pytest.approx(expected.get(piece, 0), abs=1e-6)
            assert sum(found.values()) <= 1 + 1e-6


@settings(max_examples=40)
@given(vocabularies, st.text("abc", min_size=1, max_size=14), st.integers(0, 99))
def test_with_one_vocabulary_on_both_sides_rows_stay_unchanged(pieces, text, seed):
    rng = np.random.default_rng(seed)
    tokens = tokenize(text.encode(), pieces, rng)
    probs = rng.dirichlet(np.ones(len(pieces)), len(tokens))
    assert all(longest_prefix(piece, pieces) == piece for piece in pieces)
    for found, row in zip(project(pieces, pieces, probs, tokens, tokens), probs, strict=True):
        assert found == pytest.approx(dict(enumerate(row)), abs=1e-6)
