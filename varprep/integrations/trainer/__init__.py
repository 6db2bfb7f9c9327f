"""The parts of `varprep.integrations.transformers` and `.trl`. None of them is public.

Before there is a trainer: `arguments` completes its config, `lazy_dataset` gives it rows, `dataset_tokenizer` and
`model_checks` compare vocabularies, and `input_formats` and `leaks` find a collator for the model.

Once it is built, `handoff` adjusts it through `hooks`: `step_loss` and `evaluation` average over tokens, `saving` makes
a saved folder whole, and `run_guard` checks the first step and each resumption.

`trainer_checks` tests the parts that a user gave a trainer. `packed_pairs` and `reference_model` serve DPO and KTO.
"""

from varprep.integrations import least_versions

least_versions.require("transformers", "accelerate")
