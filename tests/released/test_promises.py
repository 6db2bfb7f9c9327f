"""What users wrote against a release keeps working. Their datasets are in test_fixtures.py."""

import varprep
from tests.released import surface
from tests.samples import table


def test_no_released_name_is_gone_and_every_new_one_is_listed(tmp_path):
    released, current = set(surface.RELEASED.read_text().splitlines()), surface.current(tmp_path)
    assert not released - current, "a user's program would break"
    assert not current - released, "if these are meant to be public, run `python -m tests.released.surface`"


def test_a_released_recipe_runs(tmp_path):
    run = varprep.run(surface.project(tmp_path), no_cache=True)
    assert varprep.verify(run, source="all", seq_len=64, steps=5, batch_size=2, world_size=2)["ok"]
    assert [source["name"] for source in varprep.stats(run)["sources"]] == ["web", "chats.jsonl", "examples"]
    assert table(run.path).column_names == ["input_ids", "labels", "position_ids", "seq_lengths"]
