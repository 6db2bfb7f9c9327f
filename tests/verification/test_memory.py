"""`verify` with a budget so small that every column lies in a scratch file, and the examples form many groups."""

import pytest

from tests.verification import test_accounting
from tests.verification.conftest import Copy

pytestmark = pytest.mark.usefixtures("tiny_chunks")


@pytest.mark.parametrize(
    "case",
    [
        test_accounting.test_a_cut_example_must_be_the_same_in_every_epoch,
        test_accounting.test_the_copies_of_a_blend_must_be_alike,
        test_accounting.test_an_epoch_that_holds_one_example_in_place_of_another_is_found,
        test_accounting.test_an_example_twice_outside_a_run_is_found,
        test_accounting.test_a_training_example_in_validation_is_found,
        test_accounting.test_a_ledger_that_balances_by_hiding_its_cuts_is_found,
        test_accounting.test_a_lost_example_is_found_and_only_the_source_shows_it_once_the_ledger_agrees,
        lambda build: test_accounting.test_a_changed_id_in_a_split_example_is_found(build, "best", "none"),
    ],
)
def test_damage_is_found_at_the_same_place_whatever_the_memory(build, monkeypatch, case):
    verify = Copy.verify

    def both(self, **options):
        result = verify(self, memory=1, **options)
        assert result == verify(self, **options)
        return result

    monkeypatch.setattr(Copy, "verify", both)
    case(build)
