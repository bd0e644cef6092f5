from array import array

import pytest

from vkinfer.gpu.shaders.manifest import load_shader, shader_names
from vkinfer.gpu.shaders.specialise import specialise

TRUE, FALSE, CONSTANT, SPEC_CONSTANT, SPEC_OP, FUNCTION, DECORATE = 41, 42, 43, 50, 52, 54, 71
BOOL, UINT = 1, 2


def instructions(code):
    words, at = array("I", code), 5
    while at < len(words):
        end = at + (words[at] >> 16)
        yield words[at] & 0xFFFF, *words[at + 1 : end]
        at = end


def module(*rows):
    """A module with constant 10, whose id is 7 and default 5, and the plain constant 11, which is 3."""
    start = [(DECORATE, 10, 1, 7), (20, BOOL), (21, UINT, 32, 0), (SPEC_CONSTANT, UINT, 10, 5), (CONSTANT, UINT, 11, 3)]
    words = [word for row in [*start, *rows, (FUNCTION,)] for word in (len(row) << 16 | row[0], *row[1:])]
    return array("I", [0] * 5 + words).tobytes()


@pytest.mark.parametrize(
    ("opcode", "given", "expected"),
    [(128, {}, 8), (128, {7: 20}, 23), (130, {7: 2}, 2**32 - 1), (134, {7: 20}, 6), (137, {7: 20}, 2), (196, {}, 40)],
)
def test_arithmetic_folds_in_32_bits(opcode, given, expected):
    result = list(instructions(specialise(module((SPEC_OP, UINT, 12, opcode, 10, 11)), given)))
    assert (CONSTANT, UINT, 12, expected) in result


def test_comparisons_know_their_sign_and_feed_selections():
    code = module(
        (SPEC_OP, BOOL, 12, 176, 10, 11), (SPEC_OP, BOOL, 13, 177, 10, 11), (SPEC_OP, UINT, 14, 169, 12, 10, 11)
    )
    result = list(instructions(specialise(code, {7: 2**32 - 1})))
    assert result[-4:-1] == [(FALSE, BOOL, 12), (TRUE, BOOL, 13), (CONSTANT, UINT, 14, 3)]


def test_an_unknown_operation_and_what_follows_from_it_are_left_to_the_driver():
    rows = [(SPEC_OP, UINT, 12, 135, 10, 11), (SPEC_OP, UINT, 13, 128, 12, 11)]
    assert list(instructions(specialise(module(*rows), {})))[-3:-1] == rows


LABEL, BRANCH, PHI, AND, NEGATE, RETURN = 248, 249, 245, 167, 127, 253
IS_LARGE, UNKNOWN, FIRST, SECOND = 12, 13, 30, 31


def results_left(constant, *, condition=IS_LARGE, before=(), after=()):
    """Specialise `if (condition) FIRST else SECOND`, and return which of the two are still computed, and decorated."""
    rows = [(DECORATE, FIRST, 42), (SPEC_OP, BOOL, IS_LARGE, 176, 11, 10)]
    body = [(LABEL, 20), *before, (247, 23, 0), (250, condition, 21, 22)]
    body += [
        (LABEL, 21),
        (NEGATE, UINT, FIRST, 11),
        (BRANCH, 23),
        (LABEL, 22),
        (NEGATE, UINT, SECOND, 11),
        (BRANCH, 23),
    ]
    body += [(LABEL, 23), *after, (RETURN,), (56,)]
    words = array("I", [word for row in body for word in (len(row) << 16 | row[0], *row[1:])])
    result = list(instructions(specialise(module(*rows) + words.tobytes(), {7: constant})))
    assert result.count((BRANCH, 23)) == 2
    computed = [row[2] for row in result if row[0] == NEGATE]
    assert ((DECORATE, FIRST, 42) in result) == (FIRST in computed)
    return computed


def test_a_branch_that_the_constants_rule_out_is_emptied():
    assert (results_left(9), results_left(1)) == ([FIRST], [SECOND])
    assert results_left(1, condition=UNKNOWN) == [FIRST, SECOND]


def test_one_false_constant_decides_a_conjunction():
    both = {"condition": 14, "before": [(AND, BOOL, 14, IS_LARGE, UNKNOWN)]}
    assert (results_left(9, **both), results_left(1, **both)) == ([FIRST, SECOND], [SECOND])


def test_branches_whose_results_a_phi_names_are_kept():
    assert results_left(1, after=[(PHI, UINT, 15, FIRST, 21, SECOND, 22)]) == [FIRST, SECOND]


def test_nothing_is_left_to_fold_in_any_shader():
    for name in shader_names():
        opcodes = {row[0] for row in instructions(specialise(load_shader(name).code, {}))}
        assert not opcodes & set(range(48, 53)), name
