"""The least that any tool on this engine must do: parse 8 MB blocks, tokenize, write the ids to one Arrow file.

floor.py CORPUS TOKENIZER_DIR OUT
"""

import sys

import numpy as np
import orjson
import pyarrow as pa
from tokenizers import Tokenizer


def int32(values):
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values)])  # pa.array imports pandas


corpus, folder, out = sys.argv[1:]
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
schema = pa.schema({"input_ids": pa.list_(pa.int32())})
with open(corpus, "rb") as file, pa.ipc.new_stream(out, schema) as writer:
    while block := file.read(8_000_000) + file.readline():
        texts = [orjson.loads(line)["text"] for line in block.split(b"\n") if line]
        ids = [np.from_dlpack(encoding.ids_dlpack) for encoding in tokenizer.encode_batch(texts)]
        offsets = np.cumsum([0, *map(len, ids)], dtype=np.int32)
        column = pa.ListArray.from_arrays(int32(offsets), int32(np.concatenate(ids, dtype=np.int32, casting="unsafe")))
        writer.write_batch(pa.RecordBatch.from_arrays([column], schema=schema))
