"""datatrove's own steps for near copies and for test passages, with a task for each file of CORPUS_DIR.

    datatrove_curating.py near CORPUS_DIR OUT LANGUAGE
    datatrove_curating.py decontaminate CORPUS_DIR OUT LANGUAGE TEST_FILE

It writes the removed documents to OUT/removed and, like a linked dataset, no copy of the others.
"""

import json
import sys
from pathlib import Path

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.text import ngrams, simplify_text


def near(corpus, out, run, language):
    """Its defaults: five-word shingles, and 14 bands of 8 hashes."""
    removed = JsonlWriter(f"{out}/removed", compression=None)
    run("signatures", [JsonlReader(corpus), minhash.MinhashDedupSignature(f"{out}/signatures", language=language)])
    run("buckets", [minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], tasks=14)
    run("clusters", [minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/ids")], tasks=1)
    run("filter", [JsonlReader(corpus), minhash.MinhashDedupFilter(f"{out}/ids", exclusion_writer=removed)])


def decontaminate(corpus, out, run, language, tests):
    """It looks for 13 words in a row of any text of a test record."""
    config, removed = NGramsDecontConfig(n_grams=13), JsonlWriter(f"{out}/removed", compression=None)
    # Its indexer needs lighteval, even for a file. This is the index that it would write.
    tools = NGramsDecontFilter(f"{out}/index", config, language=language)
    values = (value for line in Path(tests).read_bytes().splitlines() for value in json.loads(line).values())
    texts = (simplify_text(value, config.norm_config) for value in values if isinstance(value, str))
    hashes = {
        tools.hash_func(" ".join(run)) for text in texts for run in ngrams(tools.tokenizer.word_tokenize(text), 13)
    }
    Path(out, "index").mkdir(parents=True)
    np.array(list(hashes), config.hash_config.np_descr).tofile(f"{out}/index/test.index.hashes")
    run("filter", [JsonlReader(corpus), NGramsDecontFilter(f"{out}/index", config, removed, language)])


if __name__ == "__main__":
    job, corpus, out, *more = sys.argv[1:]
    cores = len(list(Path(corpus).iterdir()))

    def run(name, steps, tasks=cores):
        logs = f"{out}/logs/{name}"
        LocalPipelineExecutor(
            steps, tasks=tasks, workers=min(tasks, cores), logging_dir=logs, start_method="fork"
        ).run()

    {"near": near, "decontaminate": decontaminate}[job](corpus, out, run, *more)
