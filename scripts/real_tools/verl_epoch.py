"""One epoch of verl's dataset class for supervised tuning. Arguments: checkpoint, Parquet file."""

import sys

from torch.utils.data import DataLoader
from verl.utils import hf_processor, hf_tokenizer
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset

if __name__ == "__main__":
    checkpoint, parquet = sys.argv[1:]
    config = {"pad_mode": "no_padding", "max_length": 32768}
    dataset = MultiTurnSFTDataset(
        parquet, hf_tokenizer(checkpoint), config, hf_processor(checkpoint)
    )
    for sample in DataLoader(dataset, batch_size=None, num_workers=1):
        if len(sample["position_ids"]) != 4:
            sys.exit("verl did not recognise the processor, and has dropped multimodal positions")
