"""The parts of `varprep.integrations.transformers`. None of them is public.

Before there is a trainer: `arguments` completes its config, `datasets` gives it rows, `tokenizer` compares
vocabularies, and `forms` and `leaks` find a collator for the model.

Once it is built, `running` finds it, and these adjust it: `loss` and `evaluation` average over tokens, `saving` makes a
saved folder whole, and `guards` watches the first step and each resumption. `pairs` runs DPO on packed rows.

`checks` is for a trainer that the user built.
"""

from varprep.integrations import versions

versions.require("transformers", "accelerate")
