"""The parts of `varprep.integrations.transformers`. None of them is public."""
