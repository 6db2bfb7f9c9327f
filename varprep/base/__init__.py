"""Helpers that know nothing of datasets: arrays, files, digests, seeds and wording."""
