"""The cards that `export` fills in; installed as hf_fastpatch.model_cards."""
