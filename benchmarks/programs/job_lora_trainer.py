"""PaddleNLP's Trainer tunes LoRA adapters, with accumulation, on batches padded to their longest row."""

import laps
import numpy as np
import paddle
from aistudio_sdk import hub

hub.download = getattr(hub, "download", None)  # See zoo/zoo.py.
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM


def padded(rows):
    ids = np.zeros([len(rows), max(map(len, rows))], "int64")
    labels = np.full_like(ids, -100)
    for place, row in enumerate(rows):
        ids[place, : len(row)], labels[place, : len(row) - 1] = row, row[1:]
    return {"input_ids": ids, "attention_mask": (ids > 0).astype("int64"), "labels": labels}


class Rows(paddle.io.Dataset):
    def __init__(self, random):
        self.rows = [random.integers(3, 50, random.integers(16, 96)) for _ in range(1024)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, place):
        return self.rows[place]


class Laps(TrainerCallback):
    def on_log(self, *_, logs, **__):
        if "loss" in logs:
            laps.lap(logs["loss"])


laps.start()
paddle.seed(0)
shape = {
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=2000, max_position_embeddings=128, use_cache=False, **shape)
)
model = LoRAModel(
    model,
    LoRAConfig(
        target_modules=[".*q_proj.*", ".*v_proj.*"], r=8, lora_dropout=0.05, dtype="float32"
    ),
)
model.mark_only_lora_as_trainable()
arguments = TrainingArguments(
    "output", device="cpu", max_steps=45, per_device_train_batch_size=4, gradient_accumulation_steps=2,
    learning_rate=3e-3, logging_steps=5, save_strategy="no", report_to=["none"], disable_tqdm=True,
    remove_unused_columns=False,
)  # fmt: skip
Trainer(
    model,
    args=arguments,
    train_dataset=Rows(np.random.default_rng(0)),
    data_collator=padded,
    callbacks=[Laps()],
).train()
