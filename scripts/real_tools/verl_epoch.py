"""One epoch of verl's dataset class for supervised tuning. Arguments: checkpoint, Parquet file."""

import sys

from torch.utils.data import DataLoader
from verl.utils import hf_processor, hf_tokenizer
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset


def load_dataset(checkpoint: str, parquet: str) -> MultiTurnSFTDataset:
    config = {"pad_mode": "no_padding", "max_length": 32768}
    return MultiTurnSFTDataset(parquet, hf_tokenizer(checkpoint), config, hf_processor(checkpoint))


if __name__ == "__main__":
    for sample in DataLoader(load_dataset(*sys.argv[1:]), batch_size=None, num_workers=1):
        if len(sample["position_ids"]) != 4:
            sys.exit("verl did not recognise the processor, and has dropped multimodal positions")
