import pytest


def test_ids_and_labels_are_taken_as_they_are(encode):
    result = encode([{"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8]}, {"input_ids": [9, 2, 2]}])
    assert result.ids == [[5, 6, 7, 8], [9, 2, 2]]
    assert result.labels == [[5, -100, 7, 8], [9, 2, 2]]
    assert result.encoded.prompt.tolist() == [2, 0]


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "Loss_Mask"])
@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [False, False, True, True], [0.0, 0.0, 1.0, 1.0], "[0, 0, 1, 1]"])
def test_a_token_is_trained_only_if_labels_and_every_mask_allow_it(encode, name, mask):
    record = {"input_ids": [5, 6, 7, 8], name: mask}
    result = encode([record, record | {"labels": [5, 6, -100, 8]}, record | {"assistant_mask": [1, 1, 1, 0]}])
    assert result.labels == [[-100, -100, 7, 8], [-100, -100, -100, 8], [-100, -100, 7, -100]]
    assert name in result.encoder.columns


def test_positions_and_lengths_of_one_example_are_no_sign_of_packing(encode):
    padded = {"input_ids": [2, 2, 5, 6], "attention_mask": [0, 0, 1, 1], "position_ids": [1, 1, 0, 1]}
    assert encode([padded, {"input_ids": [5, 6], "seq_lengths": [2], "cu_seqlens": [0, 2]}]).ids == [[5, 6]] * 2


def test_padding_is_known_by_the_mask_so_an_eos_that_equals_it_stays(encode):
    result = encode([{"input_ids": [2, 5, 2, 2], "attention_mask": [0, 1, 1, 0]}, {"input_ids": "[7, 2]"}])
    assert result.labels == [[5, 2], [7, 2]]
    assert "removed from 1 record" in result.warnings


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"input_ids": [49152]}, "id out of range"),
        ({"input_ids": [-1]}, "id out of range"),
        ({"input_ids": [2**40]}, "id out of range"),
        ({"input_ids": [1.5]}, "wrong type"),
        ({"input_ids": [[1, 2]]}, "wrong type"),
        ({"input_ids": [True]}, "wrong type"),
        ({"input_ids": "1 2"}, "broken JSON"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "wrong labels"),
        ({"input_ids": [1, 2], "labels": [1]}, "unequal lengths"),
        ({"input_ids": [1, 2], "labels": 1}, "wrong type"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "already packed"),
        ({"input_ids": [1, 2], "attention_mask": [1, -1]}, "wrong mask"),
        ({"input_ids": [1, 2], "loss_mask": [1, 2]}, "wrong mask"),
        ({"input_ids": [1, 2], "loss_mask": [1.0, 0.5]}, "wrong type"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "unequal lengths"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "already packed"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}, "already packed"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2]}, "already packed"),
        ({"input_ids": [1, 2, 3], "cu_seqlens": [0, 2, 3]}, "already packed"),
        ({"text": "a"}, "another shape"),
    ],
)
def test_a_bad_record_is_reported_and_its_neighbours_kept(encode, record, reason):
    result = encode([{"input_ids": [3]}, record, {"input_ids": []}, {"input_ids": [49151]}])
    assert result.reasons == {1: reason}
    assert result.ids == [[3], [49151]] and result.encoded.empty == [2]
