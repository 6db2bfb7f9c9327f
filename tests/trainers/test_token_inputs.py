"""Files of token ids that megatron-core, datatrove, OLMo-core and MosaicML streaming wrote themselves, as inputs."""

import itertools

import numpy as np
import pytest
import torch
from datatrove.pipeline.tokens.tokenizer import TokenizedFile
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

import varprep
from tests.samples import EOS, IGNORE, ids_of, table, texts, tiny_tokenizer
from tests.trainers import readers

with readers.importable():
    from olmo_core.data.utils import iter_document_indices, write_array_to_disk, write_document_indices
    from streaming import MDSWriter

DOCUMENTS = [ids_of(record["text"]) for record in texts(50)]


def read(folder, **options):
    return table(varprep.tokenize(folder, tokenizer=tiny_tokenizer(), output=folder / "out", **options)).to_pydict()


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_megatrons_builder_with_sentences_and_a_merge(tmp_path, dtype):
    (folder := tmp_path / "merged").mkdir()
    first = IndexedDatasetBuilder(str(tmp_path / "first.bin"), dtype)
    for ids in DOCUMENTS[:20]:
        first.add_document(torch.tensor(ids), [2, len(ids) - 2])
    first.finalize(str(tmp_path / "first.idx"))
    merged = IndexedDatasetBuilder(str(folder / "text_document.bin"), dtype)
    merged.add_index(str(tmp_path / "first"))
    for ids in DOCUMENTS[20:]:
        merged.add_item(torch.tensor(ids))
        merged.end_document()
    merged.finalize(str(folder / "text_document.idx"))
    assert read(folder)["input_ids"] == DOCUMENTS


def test_megatrons_builder_with_no_end_of_a_document(tmp_path):
    builder = IndexedDatasetBuilder(str(tmp_path / "a.bin"), np.uint16)
    for ids in DOCUMENTS:
        builder.add_item(torch.tensor(ids))
    builder.finalize(str(tmp_path / "a.idx"))
    assert read(tmp_path)["input_ids"] == DOCUMENTS


@pytest.mark.parametrize("token_size", [2, 4])
def test_datatroves_writer_with_a_loss_mask(tmp_path, token_size):
    file = TokenizedFile(str(tmp_path), "00000.ds", save_loss_metadata=True, token_size=token_size)
    for ids in DOCUMENTS:
        file.write(ids, np.arange(len(ids)) >= 2)
    file.close()
    (tmp_path / "00000.ds.metadata").write_text(f"gpt2|{token_size}\n")
    assert read(tmp_path)["labels"] == [[IGNORE, IGNORE, *ids[2:]] for ids in DOCUMENTS]


@pytest.mark.parametrize("has_index", [False, True])
def test_olmos_documents_are_those_of_its_own_reader(tmp_path, has_index):
    ids, path = np.array([*itertools.chain(*DOCUMENTS)], np.uint32), tmp_path / "part-0-00000.npy"
    write_array_to_disk(ids, path)
    if has_index:
        write_document_indices(path, dtype=np.uint32, eos_token_id=EOS)
    spans = iter_document_indices(path, eos_token_id=EOS, dtype=np.uint32, use_array_if_local=not has_index)
    ours = read(tmp_path, **({} if has_index else {"format": "tokens", "token_type": "uint32"}))
    assert ours["input_ids"] == [ids[start:end].tolist() for start, end in spans] == DOCUMENTS


@pytest.mark.parametrize(("encoding", "compression"), [("ndarray", None), ("ndarray:uint16", "gz"), ("json", "bz2")])
def test_mosaicmls_writer_with_ids(tmp_path, encoding, compression):
    columns = {"input_ids": encoding, "id": "int", "score": "float32"}
    with MDSWriter(out=str(tmp_path), columns=columns, compression=compression, size_limit=2000) as writer:
        for number, ids in enumerate(DOCUMENTS):
            writer.write({"input_ids": ids if encoding == "json" else np.uint16(ids), "id": number, "score": 0.5})
    ours = read(tmp_path, keep=["id", "score"])
    assert (ours["input_ids"], ours["id"], set(ours["score"])) == (DOCUMENTS, list(range(50)), {0.5})


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_mosaicmls_writer_with_text_beside_a_pickle_that_is_never_loaded(tmp_path):
    with MDSWriter(out=str(tmp_path), columns={"text": "str", "id": "pkl"}) as writer:
        for record in texts(50):
            writer.write({"text": record["text"], "id": _Trap(str(tmp_path / "loaded"))})
    assert read(tmp_path)["input_ids"] == DOCUMENTS
    assert not (tmp_path / "loaded").exists()
